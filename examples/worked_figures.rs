//! Computes figures about attention on the kernels, and prints them beside NumPy's.
//!
//!     cargo run --example worked_figures                  # every topic
//!     cargo run --example worked_figures sink eviction    # or some

use attnscope::Gpu;
use attnscope_test_support::worked_figures::{experiment::Experiment, topics};

type Topic = (&'static str, fn() -> Vec<Experiment>);

const TOPICS: [Topic; 9] = [
    ("temperature", topics::temperature),
    ("width", topics::width),
    ("head_size", topics::head_size),
    ("dilution", topics::dilution),
    ("softmax_1", topics::softmax_1),
    ("sink", topics::sink),
    ("eviction", topics::eviction),
    ("yarn", topics::yarn),
    ("floor", topics::floor),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let chosen: Vec<_> = std::env::args().skip(1).map(find_topic).collect::<Result<_, _>>()?;
    let gpu = Gpu::new()?;
    println!("on {}", gpu.info().name);
    for (topic, experiments) in if chosen.is_empty() { &TOPICS[..] } else { &chosen } {
        println!("\n{topic:50} {:>9} {:>9}", "kernels", "NumPy");
        for experiment in experiments() {
            for (figure, found) in experiment.run(&gpu)? {
                let (title, name, expected) = (&experiment.title, &figure.name, figure.expected);
                let remark = if (found - expected).abs() <= figure.bound { "" } else { " differs" };
                println!("  {title:28} {name:19} {found:9.6} {expected:9}{remark}");
            }
        }
    }
    Ok(())
}

fn find_topic(name: String) -> Result<Topic, String> {
    let names = TOPICS.map(|(known, _)| known).join(", ");
    let topic = TOPICS.into_iter().find(|(known, _)| *known == name);
    topic.ok_or(format!("no topic `{name}`: choose from {names}"))
}
