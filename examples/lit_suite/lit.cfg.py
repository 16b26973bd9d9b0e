"""Copy this folder, put your own kernels in it, and run `lit -v` on it."""

import wavegen.lit

wavegen.lit.configure(config, __file__)  # noqa: F821 (lit defines `config`)
