"""llama-server on loopback: a prefix cache that we did not write.

Only token counts and times matter here, so the model is a real tokenizer over layers of zeros.
"""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tools first, as hosted providers have them. The tokenizer's own template leaves them out.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(path, width=32, layers=1):
    import gguf
    import numpy
    from huggingface_hub import hf_hub_download

    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    model = gguf.GGUFWriter(path, "llama")
    facts = {
        "context_length": 32768,
        "embedding_length": width,
        "feed_forward_length": width,
        "block_count": layers,
        "head_count": 1,
        "layer_norm_rms_eps": 1e-5,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens],
        "token_merges": [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]],
        "eos_token_id": vocabulary["<|im_end|>"],
        "add_bos_token": False,
        "chat_template": TEMPLATE,
    }
    for name, value in facts.items():
        getattr(model, f"add_{name}")(value)
    square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {
        "token_embd": (len(tokens), width),
        "output_norm": width,
        **{f"blk.{layer}.{name}": width for layer in range(layers) for name in ("attn_norm", "ffn_norm")},
        **{f"blk.{layer}.{name}": (width, width) for layer in range(layers) for name in square},
    }
    for name, shape in shapes.items():
        model.add_tensor(f"{name}.weight", numpy.zeros(shape, numpy.float32))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


@contextmanager
def serving(model, *more):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 32768 -np 1 -t 1 --temp 0 --offline --log-disable".split()
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(["llama-server", "-m", model, *options, *more], stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(url):
                assert server.poll() is None, "llama-server stopped"
                time.sleep(0.05)
            yield url
        finally:
            server.kill()


@contextmanager
def hiding_figures(upstream):
    """A gateway that sends its headers at once, and leaves out all that tells of the cache."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            with urlopen(Request(upstream + self.path, body, {"content-type": "application/json"})) as response:
                for line in response:
                    if line.startswith((b"data: {", b"{")):
                        start, event = line[: line.index(b"{")], json.loads(line[line.index(b"{") :])
                        event.pop("timings", None)
                        event.get("usage", {}).pop("prompt_tokens_details", None)
                        line = start + json.dumps(event).encode() + b"\n"
                    self.wfile.write(line)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_port}"
        relay.shutdown()


def _is_ready(url):
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False
