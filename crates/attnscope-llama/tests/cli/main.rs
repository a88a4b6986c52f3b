//! The program, on tiny models that transformers has also run. Nothing is downloaded.

mod generate;
mod models;
mod score;
mod serve;
mod tiny;
