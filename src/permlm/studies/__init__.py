"""Ready-made experiments, built on the public interface."""
