"""Worker extensions that watch a model, and make it slow or faulty on request."""

import json
import os
import time

import torch

from vllm_tofu.integration.carrier import ROWS


class Faults:
    """For InternVL's encoder."""

    def misbehave(self, fault="none", delay="0"):
        model = self.get_model()
        vars(model).pop("extract_feature", None)
        original = model.extract_feature
        self.tiles_encoded, self.reds = 0, []

        def extract_feature(pixels):
            self.tiles_encoded += len(pixels)
            self.reds.append(float(pixels[0, 0].float().mean()))
            time.sleep(float(delay))
            rows = original(pixels)
            # This holds for magenta whether or not the pixels are normalised yet.
            red, green, blue = pixels.float().unbind(1)
            poisoned = ((red - green > 4) & (blue - green > 4)).flatten(1).all(1)
            if poisoned.any():
                if fault == "memory":
                    raise torch.OutOfMemoryError("out of memory")
                if fault == "device":
                    raise torch.AcceleratorError("an illegal memory access was encountered")
                if fault == "second rank" and self.rank == 1:
                    raise RuntimeError("only here")
                if fault == "death":
                    os._exit(1)
                if fault == "nan":
                    rows[poisoned] = torch.nan
            return rows

        model.extract_feature = extract_feature

    def order(self):
        """How red the first tile of each batch was."""
        return json.dumps(self.reds)

    def tiles(self):
        return str(self.tiles_encoded)


class WrongTrips:
    """Spoils the second trip of any model, in one way at a time."""

    def spoil(self, fault):
        model = self.get_model()
        names = "embed_multimodal", "get_mrope_input_positions"
        sound = vars(self).setdefault("sound", {name: getattr(model, name) for name in names})
        embed, place = sound.values()

        def reversed_rows(**inputs):
            return [rows.flip(0) if ROWS in inputs else rows for rows in embed(**inputs)]

        def gaps_forgotten_in_decoding(*args, **kwargs):
            return place(*args, **kwargs)[0], 0

        model.embed_multimodal = reversed_rows if fault == "rows" else embed
        model.get_mrope_input_positions = gaps_forgotten_in_decoding if fault == "gaps" else place
