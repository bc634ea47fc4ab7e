"""The eval-mode forward pass as one ONNX file per stage. Importing its modules takes a second, so do it late."""
