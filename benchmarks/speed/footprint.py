"""What a command costs from the shell: the time that it takes to start, and its peak memory.

    python benchmarks/speed/footprint.py
    python benchmarks/speed/footprint.py --beside OTHER_CHECKOUT/src

The models must be in the cache already. Commands are timed in turns with a bare `import torch`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

FILL = ["-m", "permlm", "fill", "english", "The cat drinks <mask>."]
GENERATE = ["-m", "permlm", "generate", "HuggingFaceTB/SmolLM2-360M", "The cat", "--precision"]


def cost(arguments, source=None):
    """Seconds, and the peak of resident memory in MB."""
    environment, started = os.environ | ({"PYTHONPATH": source} if source else {}), time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", nargs="*", default=[], help="other copies of permlm to measure in the same run")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    sources = [None, *args.beside]
    turns = [[cost(["-c", "import torch"]), *(cost(FILL, x) for x in sources)] for _ in range(args.repeats)]
    bare, *others = (statistics.median(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
    for source, seconds in zip(sources, others, strict=True):
        peaks = ", ".join(f"{x} {cost([*GENERATE, x], source)[1]:,.0f} MB" for x in ("fp32", "bf16", "int8"))
        print(f"{source or 'permlm'}: fill takes {seconds - bare:.2f} s beyond torch's {bare:.2f} s; {peaks}")


if __name__ == "__main__":
    main()
