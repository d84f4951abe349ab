"""The sources keep to their layers, and the check finds each kind of fault."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def check(root):
    command = [sys.executable, ROOT / "scripts/check_layers.py", root]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Layers(unittest.TestCase):
    def test_the_sources_keep_to_them(self):
        result = check(ROOT)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def test_planted_faults_are_found(self):
        for name, line, message in [
            ("optim/a.h", '#include "step/step.h"', "optim/ may not include"),
            ("optim/a.h", '#include "ampengine/amp/grad_scaler.h"', "optim/ may not include"),
            ("optim/a.h", '#include "../step/step.h"', "optim/ may not include"),
            ("ops/a.cpp", '#include "recompute/replay_state.h"', "ops/ may not include"),
            ("amp/a.cpp", "c10::impl::ExcludeDispatchKeyGuard guard;", "belongs in hooks/"),
            ("kernels/cuda/a.cu", "#include <ATen/ATen.h>", "without LibTorch"),
            ("optim/a.h", '#include "ampengine/lm/config/shape.h"', "optim/ may not include"),
            ("../lm/base/a.h", '#include "chat/jinja.h"', "lm/base/ may not include"),
            ("../lm/model/a.h", '#include "step/step.h"', "lm/model/ may not include"),
            ("../lm/data/a.h", '#include "ampengine/lm/model/model.h"', "lm/data/ may not include"),
            ("other/a.h", "", "not among the layers"),
        ]:
            with self.subTest(name=name, line=line), tempfile.TemporaryDirectory() as root:
                file = Path(root, "src", name).resolve()
                file.parent.mkdir(parents=True)
                file.write_text(line + "\n")
                result = check(root)
                self.assertEqual(result.returncode, 1)
                self.assertIn(message, result.stdout)


if __name__ == "__main__":
    unittest.main()
