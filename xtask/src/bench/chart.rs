//! The speed benchmark's chart: a panel of bars for each measure.

use super::speed::Measure;

const LABELS: f64 = 160.0;
const PANEL: f64 = 195.0;
const ROW: f64 = 22.0;
const TOP: f64 = 34.0;

pub fn draw(names: &[&str], measures: &[Measure]) -> String {
    let (width, height) = (LABELS + PANEL * measures.len() as f64, TOP + ROW * names.len() as f64 + 30.0);
    let text = |x: f64, y: f64, style: &str, words: &str| format!("<text x='{x:.0}' y='{y:.0}'{style}>{words}</text>");
    let middle = |row: usize| TOP + ROW * (row as f64 + 0.5);
    let mut parts = vec![format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>"
    )];
    parts.extend(
        names.iter().enumerate().map(|(row, name)| text(LABELS - 8.0, middle(row) + 4.0, " text-anchor='end'", name)),
    );
    for (column, measure) in measures.iter().enumerate() {
        let left = LABELS + PANEL * column as f64;
        let scale = (PANEL - 50.0) / (0..names.len()).map(|row| measure.ratios(row)[2]).fold(1.0, f64::max);
        let title = measure.title.split(',').next().unwrap_or_default();
        parts.push(text(left, TOP - 12.0, " font-weight='bold'", title));
        for (row, name) in names.iter().enumerate() {
            let is_ours = ["socket", "packet", "proxy"].iter().any(|ours| name.starts_with(ours));
            let (colour, y) = (if is_ours { "#4a90d9" } else { "#bbb" }, middle(row));
            let [low, median, high] = measure.ratios(row).map(|ratio| ratio * scale);
            parts.push(format!(
                "<rect x='{left}' y='{}' width='{median:.1}' height='14' fill='{colour}'/>\
                 <path d='M{:.1} {y}H{:.1}' stroke='black'/>",
                y - 7.0,
                left + low,
                left + high
            ));
            parts.push(text(left + high + 5.0, y + 4.0, "", &format!("{:.2}", median / scale)));
        }
    }
    let note = "Median ratio to a direct connection; the line is its 95% interval. For bulk more is better, for the rest less.";
    parts.push(text(LABELS, height - 10.0, " fill='#555'", note));
    parts.join("\n") + "\n</svg>\n"
}
