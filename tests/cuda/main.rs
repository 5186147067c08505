//! The CUDA back end. The tests in `on_card` and `placed` are ignored, because they need one; `emulated` runs each of
//! them under the emulator, in both warp orders.

#[path = "../src/backward.rs"]
mod backward;
mod calibrating;
mod emulated;
mod emulator;
mod failures;
#[path = "../e2e/fixture.rs"]
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
mod fixture;
#[path = "../e2e/heads.rs"]
mod heads;
#[path = "../e2e/models.rs"]
mod models;
mod on_card;
mod placed;
