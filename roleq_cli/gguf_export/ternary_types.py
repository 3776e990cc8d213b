"""llama.cpp's two ternary types. This file imports nothing slow, so that --help can list them."""

from roleq_cli.choices import Choice


class TernaryType(Choice):
    TQ2_0 = "tq2_0"  # 2.06 bits a weight, and the faster
    TQ1_0 = "tq1_0"  # 1.69 bits
