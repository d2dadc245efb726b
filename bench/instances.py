"""`attnspec.compare` on two loaded instances of distilgpt2, which it downloads: Hugging Face's, and a short port.

Time is the call's CPU time, against that of `import torch` in this process. Memory is resident, and is set against the
weights of the two: what the process grows by from before they are loaded to its peak.
"""

import resource
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "spec" / "selftest" / "compared"))


def main():
    from commands import report

    start = time.process_time()
    import torch

    floor = time.process_time() - start
    from gpt2_weights import port_of
    from short_gpt2 import ShortGPT2
    from transformers import GPT2LMHeadModel

    import attnspec

    torch.set_num_threads(1)
    before = psutil.Process().memory_info().rss
    original = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    port = port_of(original, ShortGPT2)
    weights = sum(weight.nbytes for model in (original, port) for weight in model.parameters())

    start = time.process_time()
    result = attnspec.compare(original, port)
    taken = time.process_time() - start
    if result.verdict != "pass":
        sys.exit(repr(result))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    report("compare, two loaded distilgpt2 instances", f"{taken:.2f} s", taken / floor, 5)
    report(
        "their memory then, against their weights", f"{(peak - before) / 2**20:.0f} MiB", (peak - before) / weights, 2
    )
    report("the same, with Python and the imports", f"{peak / 2**20:.0f} MiB", peak / weights, None)


if __name__ == "__main__":
    main()
