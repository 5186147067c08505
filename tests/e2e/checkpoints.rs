//! Checkpoints as transformers loads them, and those that are refused.
