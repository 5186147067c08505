//! What is written for upload: nothing private, and nothing wrong.
