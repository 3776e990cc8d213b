"""Which vector instructions the kernels are compiled for, and the sizes that follow from them."""

from numba import config
from numba.core.codegen import get_host_cpu_features

# The very features that numba compiles for and keys its cache by, so NUMBA_CPU_FEATURES chooses a path.
_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))

HAS_VNNI = {"+avx512vnni", "+avx512bw"} <= _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
# AMD's cores, which alone have SSE4a, can add bytes on ports that cannot multiply them.
PAIRS_COLUMNS = HAS_VNNI and "+sse4a" in _FEATURES
PATH = "AVX-512 VNNI" + ", paired" * PAIRS_COLUMNS if HAS_VNNI else "AVX2" if HAS_AVX2 else "portable"

GROUP = 20  # columns in one row's four bytes
PANEL = 64 if HAS_VNNI else 16  # rows that are multiplied together
TILE = 4 if PAIRS_COLUMNS else 6 if HAS_VNNI else 5  # tokens that share a decoded panel's registers
RUN = 512 if HAS_VNNI else 12  # groups whose sums cannot overflow 32 bits, or 16
STRIP = 64 if HAS_VNNI else 16  # floats that attention adds up at once for each query
QUERIES = 4
LARGEST_INPUT = 125  # with a digit added, it still fits a signed byte
