from statistics import median


def print_row(label, value):
    print(f"| {label:<58} | {value:<36} |", flush=True)


def format_milliseconds(durations):
    return f"median {median(durations) * 1000:.1f} ms, worst {max(durations) * 1000:.0f} ms"
