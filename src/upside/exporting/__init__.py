"""Writing an agent as one ONNX file."""

import os

from upside.core.errors import import_extra

# onnxruntime sends usage reports unless this is set when it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import_extra("onnx", "onnx", "Export")
import_extra("onnxruntime", "onnx", "Export")
