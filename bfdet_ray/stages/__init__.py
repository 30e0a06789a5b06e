"""Every stage, with exactly what it depends on. Asking for one runs the earlier ones that are out of date.

They come in five layers, each built on the one before: inputs, base, labelling, results, report.
A stage's code is imported only when it has to run, so that a finished run is checked without loading torch or Ray.
"""

from bfdet_ray.stages.report import Stages

__all__ = ["Stages"]
