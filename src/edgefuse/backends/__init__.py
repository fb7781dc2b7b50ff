"""The back ends that run the IR's programs: generated CPU kernels, Triton kernels, and a plain torch reference."""
