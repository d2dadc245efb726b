"""`make live`: the command against llama-server on loopback, with a tiny model of random weights."""

import os
import shutil
import string
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from gateway_server import KEY, free_port, gateway_fixture  # noqa: F401

pytestmark = pytest.mark.live
PREFIX = Path(__file__).parents[2] / ".live" / "env"
WIDTH, HEADS, HIDDEN = 32, 2, 64


def llama_server():
    installed = PREFIX / "bin" / "llama-server"
    if found := shutil.which("llama-server") or shutil.which(installed):
        return found
    if not shutil.which("micromamba"):
        pytest.fail("make live needs llama-server (llama.cpp) on PATH, or micromamba to install it", pytrace=False)
    command = ["micromamba", "create", "--yes", "--prefix", PREFIX, "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*command, "llama.cpp=*=cpu*"], check=True)
    return installed


def write_model(path):
    import gguf  # only `make live` installs it

    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    silent = len(tokens)
    tokens |= dict.fromkeys(string.ascii_letters + string.digits + "▁", kind.NORMAL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))

    shapes = dict.fromkeys(["token_embd", "output"], (len(tokens), WIDTH))
    shapes |= {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (HIDDEN, WIDTH), "blk.0.ffn_up": (HIDDEN, WIDTH), "blk.0.ffn_down": (WIDTH, HIDDEN)}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    # One feature is always large, and rules out the byte tokens: a random run of them is not UTF-8.
    weights["token_embd"][:, 0] = 3
    weights["output"][:silent, 0] = -20
    for name, weight in weights.items():
        writer.add_tensor(f"{name}.weight", weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_ready(port):
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            return response.status == 200
    return False


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("live"), free_port()
    write_model(folder / "tiny.gguf")
    command = [llama_server(), "--model", folder / "tiny.gguf", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--api-key", KEY, "--embeddings", "--pooling", "mean", "--chat-template", "chatml", "--threads", "1"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    log = folder / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as server:
        try:
            deadline = time.monotonic() + 60
            while not is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_an_answer(gateway, base_url):
    run = gateway(base_url, max_tokens=8)
    assert (run.status, run.err) == (0, "")
    assert "[cut short by max_tokens]" in run.out and "prompt, 8 completion" in run.out


def test_a_wrong_key(gateway, base_url, monkeypatch):
    monkeypatch.setenv("TAOTOKEN_API_KEY", "sk-wrong")
    run = gateway(base_url)
    assert run.status == 1 and run.err.startswith("unauthorized: ") and "401" in run.err


def test_logprobs(gateway, base_url):
    run = gateway(base_url, "--logprobs", max_tokens=4)
    sums = [float(line.split()[2]) for line in run.out.splitlines() if line.split()[1] == "sum"]
    assert run.status == 0 and len(sums) == 4
    assert all(5 / 63 < total < 1 for total in sums)  # the likeliest 5 of the 63 tokens that the model can say


def test_embeddings(gateway, base_url):
    run = gateway(base_url, "--embeddings", max_tokens=4)
    assert run.status == 0 and f"(3, {WIDTH})" in run.out
