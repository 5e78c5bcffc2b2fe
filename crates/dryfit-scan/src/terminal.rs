//! The summary as text.

use dryfit_core::report::{Style, printable};

use crate::summary::{Batches, Bin, Place, Summary, grouped, rows};

const WIDTH: usize = 100;
const MARGIN: usize = 14;
const BAR_WIDTH: usize = 30;
const SHOWN_LONGEST: usize = 5;
const SHOWN_MALFORMED: usize = 20;
const SHOWN_NULLS: usize = 3;
/// The suggested budget holds this many rows of the 90th percentile, unless a batch size is given.
const USUAL_BATCH_SIZE: usize = 32;

/// Lines beside a label. They may quote the user.
fn section<T: AsRef<str>>(label: &str, lines: impl IntoIterator<Item = T>) -> String {
    let labels = [format!("  {label}")].into_iter().chain(std::iter::repeat(String::new()));
    let line = |(label, line): (String, T)| {
        format!("{label:MARGIN$}{}", printable(line.as_ref())).trim_end().to_owned() + "\n"
    };
    labels.zip(lines).map(line).collect()
}

fn paragraph(label: &str, text: &str) -> String {
    let whole_words = textwrap::WordSplitter::NoHyphenation;
    let options = textwrap::Options::new(WIDTH - MARGIN).break_words(false).word_splitter(whole_words);
    section(label, textwrap::wrap(&printable(text), options))
}

/// Cells in columns, each as wide as its widest. All but the last are set to the right.
fn table<const N: usize>(lines: Vec<[String; N]>) -> Vec<String> {
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| if column + 1 < N { width(column) } else { 0 });
    let padded = |cells: &[String; N]| {
        cells.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}")).collect::<Vec<_>>()
    };
    lines.iter().map(|cells| padded(cells).join("  ")).collect()
}

fn percent(share: f64) -> String {
    match 100.0 * share {
        0.0 => "0%".into(),
        ..0.1 => "<0.1%".into(),
        small @ ..9.95 => format!("{small:.1}%"),
        99.5..100.0 => ">99%".into(),
        large => format!("{large:.0}%"),
    }
}

fn number(value: impl TryInto<u64>) -> String {
    grouped(value.try_into().unwrap_or(u64::MAX))
}

impl Summary {
    pub fn to_text(&self, style: Style) -> String {
        let median = number(self.median as u64) + if self.median.fract() > 0.0 { ".5" } else { "" };
        let headline = format!(
            "dryfit: {}; the median has {median} {} and the longest {}",
            rows(self.rows as u64),
            self.unit,
            number(self.max)
        );
        let headline =
            if style == Style::Colour { format!("\x1b[1m{headline}\x1b[0m\n") } else { headline + "\n" };
        let spread = [("90%", self.p90), ("99%", self.p99), ("99.9%", self.p999), ("max", self.max)];
        let spread = spread.map(|(name, length)| format!("{name} {}", number(length))).join(", ");
        let opening = [
            headline,
            paragraph("read", &self.sources()),
            paragraph("counted", &self.method()),
            paragraph("lengths", &format!("min {}, median {median}, {spread}", number(self.min))),
        ];
        let caveats = self.caveats.iter().map(|caveat| paragraph("caveat", caveat));
        let blocks = [
            opening.concat(),
            section("rows", self.bars(style)),
            section("longest", self.longest()),
            section("cut-offs", self.cutoff_table()),
            self.batches.as_ref().map(|batches| self.batch_lines(batches)).unwrap_or_default(),
            self.flaws() + &caveats.collect::<String>(),
            self.next_step(),
        ];
        blocks.into_iter().filter(|block| !block.is_empty()).collect::<Vec<_>>().join("\n")
    }

    fn sources(&self) -> String {
        let mut ways: Vec<String> = Vec::new();
        for file in self.files.iter().filter(|file| file.rows > 0) {
            let column =
                file.column.as_ref().map(|name| format!(" in column \"{name}\"")).unwrap_or_default();
            let companion =
                file.companion.as_ref().map(|name| format!(" with \"{name}\"")).unwrap_or_default();
            let way = format!("{}, {}{column}{companion}", file.format, file.holds.unwrap_or("text"));
            if !ways.contains(&way) {
                ways.push(way);
            }
        }
        match &self.files[..] {
            [first, .., last] => {
                format!("{} files, {} to {}: {}", self.files.len(), first.file, last.file, ways.join("; "))
            }
            files => format!("{}: {}", files[0].file, ways.concat()),
        }
    }

    fn method(&self) -> String {
        let total = format!("{} {}", number(self.total), self.unit);
        match (&self.tokenizer, &self.padding) {
            (_, Some(padding)) => {
                format!("{total}, without the padding: id {} on the {}", padding.id, padding.side)
            }
            (Some(name), _) => format!("{total} of {name}, special ones included"),
            _ if self.unit == "words" => format!("{total}, split at white space; --tokenizer counts tokens"),
            _ => total,
        }
    }

    fn bars(&self, style: Style) -> Vec<String> {
        let mut bins: Vec<_> = self.histogram.iter().map(|bin| Bin { ..*bin }).collect();
        bins.dedup_by(|next, gap| {
            let are_empty = gap.rows == 0 && next.rows == 0;
            gap.max = if are_empty { next.max } else { gap.max };
            are_empty
        });
        let most = bins.iter().map(|bin| bin.rows).max().unwrap_or(1);
        let cell = if style == Style::Colour { "█" } else { "#" };
        let line = |bin: &Bin| {
            let span = if bin.min == bin.max {
                number(bin.min)
            } else {
                format!("{} - {}", number(bin.min), number(bin.max))
            };
            [span, number(bin.rows), cell.repeat((bin.rows * BAR_WIDTH).div_ceil(most))]
        };
        table(bins.iter().map(line).collect())
    }

    /// A place that an editor can open or, where a format has no lines, the row within its file.
    fn locate(&self, place: &Place) -> String {
        let file = self.files.iter().rfind(|file| file.rows > 0 && file.first_row <= place.row);
        match file.filter(|file| place.line.is_none() && file.first_row > 0) {
            Some(file) => format!("{place}, its row {}", place.row - file.first_row),
            None => place.to_string(),
        }
    }

    fn longest(&self) -> Vec<String> {
        let lines = self.outliers.iter().take(SHOWN_LONGEST).map(|row| {
            [
                format!("{} {}", number(row.length), self.unit),
                format!("row {}", row.place.row),
                self.locate(&row.place),
            ]
        });
        table(lines.collect())
    }

    fn cutoff_table(&self) -> Vec<String> {
        let of_total = |lost: u64| format!("{} of {}", percent(lost as f64 / self.total as f64), self.unit);
        let lines = self.cutoffs.iter().map(|cutoff| {
            let share = percent(cutoff.rows_over as f64 / self.measured_rows as f64);
            let over = format!("{} ({share})", number(cutoff.rows_over));
            [
                number(cutoff.length),
                over,
                of_total(cutoff.lost_by_truncating),
                of_total(cutoff.lost_by_dropping),
                String::new(),
            ]
        });
        let heading = ["length", "rows over it", "truncating loses", "dropping loses", ""].map(String::from);
        if self.cutoffs.is_empty() { Vec::new() } else { table([heading].into_iter().chain(lines).collect()) }
    }

    fn batch_lines(&self, batches: &Batches) -> String {
        let worst = &batches.worst;
        let padding = format!(
            "in batches of {}, {} in this order, {} shuffled, {} sorted by length",
            number(batches.size),
            percent(batches.padding),
            percent(batches.padding_shuffled),
            percent(batches.padding_sorted)
        );
        let worst = format!(
            "step {} of {} in this order: {} x {} = {} {}, against a median of {}, because of row {}",
            number(worst.step),
            number(batches.count),
            number(worst.rows),
            number(worst.longest.length),
            number(worst.padded),
            self.unit,
            number(batches.median_padded),
            worst.longest.place.row
        );
        paragraph("padding", &padding) + &paragraph("worst batch", &worst)
    }

    fn flaws(&self) -> String {
        let more = |all: u64, shown: usize| match all.saturating_sub(shown as u64) {
            0 => None,
            rest => Some(format!("and {} more; --json lists up to 1,000", number(rest))),
        };
        let malformed = self.malformed.iter().take(SHOWN_MALFORMED).map(|row| {
            let fate = if row.length.is_some() { "" } else { "; not measured" };
            format!("{}  row {} {}{fate}", self.locate(&row.place), row.place.row, row.reason)
        });
        let nulls = self
            .nulls
            .iter()
            .take(SHOWN_NULLS)
            .map(|place| format!("{}  row {}", self.locate(place), place.row));
        let mut text = section("malformed", malformed.chain(more(self.malformed_rows, SHOWN_MALFORMED)))
            + &section("null", nulls.chain(more(self.null_rows, SHOWN_NULLS)));
        if self.measured_rows < self.rows {
            let advice = format!(
                "{} couldn't be measured. Each keeps its row number, and has length 0 in --lengths. \
                 Scan again if you mend or remove any.",
                rows((self.rows - self.measured_rows) as u64)
            );
            text += &paragraph("unmeasured", &advice);
        }
        text
    }

    fn next_step(&self) -> String {
        let Some(file) = &self.lengths_file else {
            let advice = "Add --lengths lengths.npy to save each row's length for dryfit.BatchSampler, \
                          which sizes batches by length.";
            return paragraph("next", advice);
        };
        let size = self.batches.as_ref().map_or(USUAL_BATCH_SIZE, |batches| batches.size.min(self.rows));
        let budget = (size as u64 * u64::from(self.p90.max(1))).next_power_of_two();
        let saved = format!(
            "{file}: one length for each row, in the order read. Your dataset's len() must be {}.",
            self.rows
        );
        let code = [
            format!(
                "sampler = dryfit.BatchSampler(numpy.load({}), max_tokens={budget})",
                serde_json::json!(file)
            ),
            "loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=...)".into(),
        ];
        let warning = (u64::from(self.max) > budget)
            .then(|| "First truncate or drop the rows that are longer than max_tokens.".into());
        paragraph("saved", &saved) + &section("next", warning.into_iter().chain(code))
    }
}
