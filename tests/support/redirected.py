"""`redirected.py -m MODULE ...` runs MODULE with the vendors' default URLs replaced by the rig's."""

import os
import runpy
import sys
from functools import partialmethod

from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.deepgram.stt import DeepgramSTTService

from turntape.testing import loopback

DeepgramSTTService.__init__ = partialmethod(
    DeepgramSTTService.__init__, base_url=os.environ["DEEPGRAM_BASE_URL"]
)
CartesiaTTSService.__init__ = partialmethod(
    CartesiaTTSService.__init__, url=f"{os.environ['CARTESIA_BASE_URL']}/tts/websocket"
)
sys.argv[0] = loopback.__file__
runpy.run_path(loopback.__file__, run_name="__main__")
