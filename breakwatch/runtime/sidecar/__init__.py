"""The process that judges and stores for a host and its forked workers. Where none can be started, it is a thread.

process      its start and its end
serving      reads each host's messages, and answers its questions
hosts        tells a host what became of its calls
inbox        the calls that are not stored yet
worker       puts them in order, and has them stored
store_queue  writes them to one store, and waits out its faults
preview      judges a request that has not been sent

Only the last two load libraries. The others must be reading their sockets within moments of the start.
"""
