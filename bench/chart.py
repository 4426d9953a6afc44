"""Plot bytes written against time."""

import matplotlib.pyplot as plot

from slotguard.model.units import MIB


def draw_chart(traces, limit_bytes, output_path):
    plot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "slotguard"}
    figure, axes = plot.subplots(figsize=(7.5, 3.4), layout="constrained")
    end_time = max(points[-1][0] for points in traces.values())
    for name, points in traces.items():
        times = [timestamp for timestamp, _ in points] + [end_time]
        sizes = [written_bytes / MIB for _, written_bytes in points] + [points[-1][1] / MIB]
        axes.plot(times, sizes, linewidth=2, label=f"{name}: {sizes[-1]:.0f} MiB")
    axes.axhline(
        limit_bytes / MIB, color="grey", linestyle=":", label=f"the slot: {limit_bytes // MIB} MiB"
    )
    axes.set(xlabel="seconds since the first write", ylabel="MiB written", xlim=(0, end_time))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(output_path, metadata={"Date": None})
