//! The README's picture of a failover: for how long a busy client is cut off behind each balancer.

use super::{
    failover::WINDOW,
    table::{Table, quantile},
};

const FAULTS: [(&str, &str); 2] = [
    ("Silent while sending: a request succeeds, s", "The apiserver's machine dies"),
    ("SIGSTOP: a busy client has moved, s", "The apiserver freezes"),
];
const CONTESTANTS: [(&str, &str); 3] = [("socket", "apiserver-lb"), ("nginx", "nginx"), ("haproxy", "haproxy")];
const LEFT: f64 = 100.0;
/// Where the fault is, and the width of a second.
const ZERO: f64 = 150.0;
const SECOND: f64 = 11.0;
const ROW: f64 = 22.0;
const WORKING: &str = "#9ecae1";
const CUT_OFF: &str = "#cb3b2c";

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}'{style}>{words}</text>\n")
}

fn bar(from: f64, to: f64, y: f64, colour: &str) -> String {
    format!("<rect x='{from:.1}' y='{y}' width='{:.1}' height='17' fill='{colour}'/>\n", to - from)
}

pub fn draw(table: &Table) -> String {
    let limit = WINDOW.as_secs_f64();
    let (right, mut y, mut body) = (ZERO + limit * SECOND, 4.0, String::new());
    for (row, title) in FAULTS {
        body += &text(ZERO - 5.0, y + 16.0, " font-weight='bold'", &format!("▼ {title}"));
        y += ROW;
        for (column, name) in CONTESTANTS {
            let seconds = quantile(&table.samples(row, column), 0.5);
            let end = ZERO + seconds.min(limit) * SECOND;
            body += &text(LEFT - 8.0, y + 13.0, " text-anchor='end'", name);
            body += &(bar(LEFT, right, y, WORKING) + &bar(ZERO, end, y, CUT_OFF));
            body += &match seconds {
                _ if seconds < limit / 2.0 => text(end + 6.0, y + 13.0, "", &format!("cut off for {seconds:.1} s")),
                _ if seconds < limit => {
                    text(ZERO + 6.0, y + 13.0, " fill='white'", &format!("cut off for {seconds:.0} s"))
                }
                _ => text(ZERO + 6.0, y + 13.0, " fill='white'", &format!("still cut off after {limit} s")),
            };
            y += ROW;
        }
    }
    for second in (0..=WINDOW.as_secs()).step_by(10) {
        body +=
            &text(ZERO + second as f64 * SECOND, y + 12.0, " text-anchor='middle' fill='#555'", &format!("{second} s"));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        right + 20.0,
        y + 20.0
    )
}
