"""Runs sites.py in each mode over shaped links, and kills and restarts one site on the way.

Start it with compare_modes.sh, which gives it a network of its own.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import sites
import torch
from fashion_mnist import load

import stepwell
from bench.network import Link, bridged_links

Data = tuple[torch.Tensor, torch.Tensor]

SERVER_HOST = "198.51.100.1"  # The bridge that the links meet at.
DOWNTIME = 2.0
LABELS = {"sync": "Sync", "elastic": "Elastic", "async": "Async", "diloco": "DiLoCo"}
USUAL_MODES = list(LABELS)
LABELS |= {"float32": "Float32", "topk": "TopK"}  # These two are DiLoCo over Sync.

# Forked sites have PyTorch and the data at once. This process never connects, so it may fork.
fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Run:
    mode: str
    curve: list[tuple[float, float]]  # Seconds, and test accuracy in percent.
    killed_at: float
    up: float  # In megabytes, as is the next.
    down: float

    @property
    def megabytes(self) -> float:
        return self.up + self.down


def evaluate(address: str, mode: str, test: Data, step: Any, results: Connection) -> None:
    """Follows the job as a reader. It scores afterwards, to leave the cores to the sites."""
    reader = stepwell.connect(address).read(mode, wait=True)
    seen = []
    while True:
        step.value = reader.global_step
        seen.append((time.monotonic(), {k: torch.tensor(v) for k, v in reader.params.items()}))
        if reader.finished:
            break
        time.sleep(0.1 + (seen[-1][0] - seen[0][0]) / 50)
        reader.pull(after=reader.global_step)

    net, images, curve = sites.make_net(), test[0] / 255, []
    for moment, params in seen:
        net.load_state_dict(params)
        curve.append((moment, 100 * (net(images).argmax(1) == test[1]).float().mean().item()))
    results.send(curve)


def bytes_over(links: Sequence[Link]) -> tuple[int, int]:
    """From the sites and to them, with every header and heartbeat."""
    up = down = 0
    for link in links:
        with link.far_end():
            counters = Path("/proc/thread-self/net/dev").read_text().split("far:")[1].split()
        up, down = up + int(counters[8]), down + int(counters[0])
    return up, down


def run(mode: str, address: str, links: Sequence[Link], train: Data, test: Data) -> Run:
    processes: list[BaseProcess] = []

    def start(target: Callable[..., None], *arguments: object) -> None:
        processes.append(fork.Process(target=target, args=arguments, daemon=True))
        processes[-1].start()

    def start_site(site: int) -> None:
        with links[site].far_end():
            start(sites.train, mode, site, *train, address)

    def wait_until(condition: Callable[[], bool]) -> None:
        while True:
            if any(process.exitcode for process in processes):
                raise SystemExit(f"{mode}: a process failed")
            if condition():
                return
            time.sleep(0.01)

    before, step = bytes_over(links), fork.RawValue("q", 0)
    results, sender = fork.Pipe(duplex=False)
    start(evaluate, address, mode, test, step, sender)
    for site in range(sites.SITES):
        start_site(site)

    wait_until(lambda: step.value >= sites.STEPS[mode] // 4)
    victim = processes.pop()
    victim.kill()
    victim.join()
    killed = time.monotonic()
    # A job that goes on without the site must not end before it is back.
    wait_until(lambda: time.monotonic() > killed + DOWNTIME or step.value >= sites.STEPS[mode] // 2)
    start_site(sites.SITES - 1)

    wait_until(results.poll)
    curve = results.recv()
    wait_until(lambda: not any(process.is_alive() for process in processes))
    began = curve[0][0]
    curve = [(moment - began, accuracy) for moment, accuracy in curve]
    up, down = ((end - start) / 1e6 for start, end in zip(before, bytes_over(links), strict=True))
    return Run(mode, curve, killed - began, up, down)


def plot(runs: Sequence[Run], rate: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for one in runs:
        label = f"{LABELS[one.mode]}: {one.curve[-1][1]:.1f}% on {one.megabytes:,.0f} MB"
        (line,) = axes.plot(*zip(*one.curve, strict=True), label=label)
        kill = min(one.curve, key=lambda point: abs(point[0] - one.killed_at))
        axes.plot(*kill, "x", color=line.get_color(), markersize=9, markeredgewidth=2)
    axes.set(xlabel="seconds", ylabel="test accuracy, %", xlim=(0, None), ylim=(75, 89))
    axes.set_title(f"Fashion-MNIST at three sites, {rate} links. One site is killed at each cross")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="compare_modes.sh", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=LABELS, default=USUAL_MODES)
    parser.add_argument("--rate", default="100mbit", help="of each site's link, as tc spells it")
    parser.add_argument("--plot", type=Path, help="a file for accuracy against time")
    parser.add_argument("--data", type=Path, default=sites.DATA, help="the IDX files")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this needs a network with only loopback; run compare_modes.sh")

    torch.set_num_threads(1)
    torch.optim.Adam(sites.make_net().parameters()).step()  # Its imports take seconds.
    train, test = load(args.data, "train"), load(args.data, "t10k")
    with (
        bridged_links(sites.SITES, args.rate) as links,
        stepwell.serve(listen=f"{SERVER_HOST}:0", insecure=True) as server,
        tempfile.TemporaryDirectory() as state,
    ):
        os.environ["XDG_STATE_HOME"] = state  # Where sites keep their own state under TopK.
        runs = [run(mode, server.address, links, train, test) for mode in dict.fromkeys(args.modes)]

    print("| Mode | Test accuracy | Seconds | MB over the links | Up | Down |")
    print("|---|---:|---:|---:|---:|---:|")
    for one in runs:
        seconds, accuracy = one.curve[-1]
        traffic = f"{one.megabytes:.1f} | {one.up:.3f} | {one.down:.3f}"
        print(f"| {LABELS[one.mode]} | {accuracy:.2f}% | {seconds:.1f} | {traffic} |")
    size = sum(param.nbytes for param in sites.make_net().parameters()) / 1e6
    print(f"\nOf what goes up, {size:.3f} MB are the initial values, which one site sends once.")
    if args.plot:
        plot(runs, args.rate, args.plot)


if __name__ == "__main__":
    main()
