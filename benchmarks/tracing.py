"""Run the GPU workloads with `profile=true`: print where the time goes, and keep the Chrome traces in one archive."""

import json
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import gpu
import measuring

ROUNDS, SHOWN = 8, 12
ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


def summarize(trace: Path) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    for title, kinds in {"on the device": ON_DEVICE, "calls to CUDA": ("cuda_runtime", "cuda_driver")}.items():
        calls, microseconds = Counter[str](), Counter[str]()
        for event in events:
            if event.get("cat") in kinds:
                calls[event["name"]] += 1
                microseconds[event["name"]] += event["dur"]
        print(f"  {title}, in the traced rounds: {calls.total()} taking {microseconds.total() / 1000:.2f} ms")
        for name, spent in microseconds.most_common(SHOWN):
            print(f"    {spent / 1000:9.2f} ms {calls[name]:7} x {name[:130]}")


def main() -> int:
    parser = gpu.arguments(__doc__)
    parser.add_argument("--archive", required=True, type=Path, help="the .tar.gz to write")
    options = parser.parse_args()
    traces = {}
    with tempfile.TemporaryDirectory() as folder:
        bench = gpu.Bench(options, Path(folder))
        for name in options.workloads:
            run_dir = bench.folder / name
            with bench.going_on():
                measuring.run_alone(bench.ours(bench.assignment(name, ROUNDS), "profile=true"), run_dir)
                untraced = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-2])
                times = ", ".join(f"{key} {1000 * value:.2f}" for key, value in untraced.items() if "time/" in key)
                print(f"{name}: {gpu.settings_used(run_dir)}\n  ms in a round that is not traced: {times}")
                traces[f"{name}.json"] = run_dir / "profile" / "rank0.json"
                summarize(traces[f"{name}.json"])
                # Written anew each time, so that it is whole if a time limit ends the next run.
                with tarfile.open(options.archive, "w:gz", compresslevel=3) as archive:
                    for member, trace in traces.items():
                        archive.add(trace, member)
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
