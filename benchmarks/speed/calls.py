"""Single calls beside the bare matmuls of the same shapes, and on a GPU beside its peak rates."""

from collections.abc import Iterator

from benchmarks.speed.bench import Bench, Row

# Dense bf16 operations, and bytes, a second: the makers' figures for the SXM cards.
_PEAKS = {"H100": (989e12, 3.35e12), "H200": (989e12, 4.8e12), "A100": (312e12, 2.04e12)}


def measure(bench: Bench) -> Iterator[Row]:
    found = bench.program("benchmarks.speed.call_timing", bench.device, bench.repeats)
    for name, (ours, bare) in found["seconds"].items():
        yield Row(
            f"{name}, {found['model']}",
            f"**{bare / ours:.0%}** of the bare matmuls' speed: "
            f"{ours * 1e3:.0f} ms against {bare * 1e3:.0f} ms",
            "80%",
        )
    if bench.device == "cpu":
        return
    peaks = next((rates for card, rates in _PEAKS.items() if card in found["card"]), None)
    rates = (found["training_flops_per_second"], found["decoding_bytes_per_second"])
    shares = (
        [f"**{r / p:.0%}**: " for r, p in zip(rates, peaks, strict=True)] if peaks else [""] * 2
    )
    card = found["card"]
    yield Row(
        f"FLOP utilisation in training, {card}", f"{shares[0]}{rates[0] / 1e12:.0f} TFLOP/s", "40%"
    )
    yield Row(
        f"memory bandwidth in decoding, {card}", f"{shares[1]}{rates[1] / 1e9:.0f} GB/s", "65%"
    )
