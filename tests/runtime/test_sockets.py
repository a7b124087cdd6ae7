"""Messages arrive whole and in order, however their bytes are cut and whoever interrupts the sender."""

import os
import random
import threading

import pytest

from breakwatch.runtime.sockets import Descriptor, MessageReceiver, MessageSender, Socket, socket_pair


def all_from(receiver):
    messages = []
    while not receiver.has_ended:
        messages += receiver.receive()
    return messages


def bodies(seed, count):
    draw = random.Random(seed)
    return [draw.randbytes(draw.choice([0, 1, 5000, 3_000_000])) for _ in range(count)]


def test_a_backlog_is_sent_on_by_itself_and_threads_do_not_mix_their_messages():
    ours, theirs = socket_pair()
    sender, receiver, received = MessageSender(ours), MessageReceiver(theirs), []

    def send(seed):
        for body in bodies(seed, 10):
            sender.send("body", [seed], body)

    threads = [threading.Thread(target=send, args=[seed]) for seed in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sender.held_bytes
    while len(received) < 30:
        received += receiver.receive()
    sender.shut()
    for seed in range(3):
        assert [message.body for message in received if message.values == [seed]] == bodies(seed, 10)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs files in memory")
@pytest.mark.parametrize("reads", [0, 1, 20, 60])
def test_the_spill_completes_a_stream_that_was_cut_anywhere(reads):
    (ours, theirs), spill = socket_pair(), Descriptor(os.memfd_create("spill"))
    sender, receiver, received = MessageSender(ours, spill), MessageReceiver(theirs, spill), []
    for body in bodies(1, 30):
        sender.send("body", [], body)
    for _ in range(reads):
        received += receiver.receive(0.01)
    sender.shut()
    assert [message.body for message in received + all_from(receiver)] == bodies(1, 30)
    spill.close()


def test_a_receiver_has_not_caught_up_while_more_is_waiting():
    ours, theirs = socket_pair()
    sender, receiver, states = MessageSender(ours), MessageReceiver(theirs), []
    for _ in range(20):
        sender.send("body", [], bytes(30_000))
    while sum(count for count, _ in states) < 20:
        states.append((len(receiver.receive()), receiver.has_caught_up))
    assert (states[0][1], states[-1][1]) == (False, True)


class Interrupted(Socket):
    """Runs `interruption` just after the kernel has taken some bytes."""

    interruption = None

    def send(self, *args):
        count, interruption, self.interruption = super().send(*args), self.interruption, None
        if interruption:
            interruption()
        return count


def test_a_finaliser_may_send_in_the_middle_of_a_message():
    ours, theirs = socket_pair()
    sender = MessageSender(socket := Interrupted(ours.detach()))
    socket.interruption = lambda: sender.send("inner", [], b"2")
    sender.send("outer", [], bytes(100_000))
    sender.shut()
    assert all_from(MessageReceiver(theirs)) == [("outer", [], bytes(100_000)), ("inner", [], b"2")]


def test_a_ctrl_c_in_the_middle_of_a_message_ends_the_stream_without_it():
    def press():
        raise KeyboardInterrupt

    ours, theirs = socket_pair()
    sender = MessageSender(socket := Interrupted(ours.detach()))
    sender.send("whole", ["\ud800"])
    socket.interruption = press
    with pytest.raises(KeyboardInterrupt):
        sender.send("cut", [], bytes(100_000))
    sender.send("later")
    assert (sender.is_open, all_from(MessageReceiver(theirs))) == (False, [("whole", ["\ud800"], b"")])
