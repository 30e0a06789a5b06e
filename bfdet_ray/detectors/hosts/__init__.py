"""The methods that BFDet plugs into: each one's classifier, losses and inference rule, in plain torch."""

from bfdet_ray.detectors.hosts.baron import BaronOnCaptions, BaronOnCrops
from bfdet_ray.detectors.hosts.classifiers import SigmoidHost
from bfdet_ray.detectors.hosts.detic import Detic
from bfdet_ray.detectors.hosts.host import Host
from bfdet_ray.detectors.hosts.regionclip import RegionClip
from bfdet_ray.detectors.hosts.vild import Vild
from bfdet_ray.detectors.hosts.vldet import Vldet


def host_class(name: str, captioned: bool) -> type[Host]:
    baron = BaronOnCaptions if captioned else BaronOnCrops
    others: dict[str, type[Host]] = {"detic": Detic, "vldet": Vldet, "vild": Vild, "regionclip": RegionClip}
    return {"base": SigmoidHost, "baron": baron, **others}[name]
