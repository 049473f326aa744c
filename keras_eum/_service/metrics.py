"""A report as Prometheus gauges."""

import re
from typing import Any

import prometheus_client

from keras_eum._statistics.figures import Report

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(report: Report, model: str) -> bytes:
    """A figure that is unknown is left out."""
    registry = prometheus_client.CollectorRegistry()
    options: dict[str, Any] = {"namespace": "keras_eum", "registry": registry}
    for path, value in report.to_dict(flat=True).items():
        name = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", path).replace(
            ".", "_"
        )
        prometheus_client.Gauge(name, f"The report's {path}", **options).set(value)
    prometheus_client.Info("model", "The export that decides", **options).info({"model": model})
    return prometheus_client.generate_latest(registry)
