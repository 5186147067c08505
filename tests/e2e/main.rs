//! The binary, run as a user runs it, on a small generated checkpoint. Nothing here needs a network.

mod activations;
mod architectures;
mod bad_input;
mod caches;
mod commands;
mod den_compat;
mod drafting;
mod fixture;
mod gate;
mod heads;
mod hub;
mod mixes;
mod models;
mod reports;
mod sequences;
mod suite;
