"""The four lymphocyte detectors of Swiderska-Chadaj et al. (2019), which give points.

The paper states their sizes but not their layers, so those are built to meet the sizes.
"""

from qpcells.models.points.base import PointNetwork
from qpcells.models.points.fcn import Fcn
from qpcells.models.points.lsm import Lsm
from qpcells.models.points.unet import UNet
from qpcells.models.points.yollo import Yollo

NETWORKS: dict[str, type[PointNetwork]] = {"unet": UNet, "fcn": Fcn, "yollo": Yollo, "lsm": Lsm}
