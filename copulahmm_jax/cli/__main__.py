import sys

from copulahmm_jax.cli import main

sys.exit(main())
