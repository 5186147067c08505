//! The binary, run as a user runs it, on a small generated checkpoint. Nothing here needs a network.

mod activations;
mod architectures;
mod bad_input;
mod caches;
mod commands;
mod den_compat;
mod drafting;
mod edits;
mod fixture;
mod gate;
mod heads;
mod hub;
mod library;
mod memory;
mod mixes;
mod models;
mod parts;
mod real_inputs;
mod reports;
mod resume;
mod sequences;
mod shards;
mod suite;
mod texts;
mod updates;
