//! Perplexity by position and the bytes of a token, with a column for each policy.

use super::losses::Losses;

pub fn render(results: &[Losses], span: usize) -> String {
    let spans = results[0].by_position(span).map(|(at, _)| format!("{}-{}", at.start(), at.end()));
    let labels = ["perplexity".into()]
        .into_iter()
        .chain(spans)
        .chain(["all", "bytes/token"].map(String::from));
    let mut lines: Vec<_> = labels.map(|label: String| format!("{label:<16}")).collect();
    for losses in results {
        let values = losses.by_position(span).map(|(_, value)| value).chain([losses.perplexity()]);
        let cells = [losses.policy.to_string()]
            .into_iter()
            .chain(values.map(|value| format!("{value:.3}")))
            .chain([losses.bytes_per_token.to_string()]);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &format!(" {cell:>11}");
        }
    }
    lines.join("\n") + "\n"
}
