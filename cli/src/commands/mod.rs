pub mod bench;
pub mod gate;
pub mod inspect;
pub mod logits;
pub mod run;
pub mod selftest;
pub mod verify;
pub mod write;
