//! Holds the steps of one process, in pages, as there can be millions.

use std::{cell::RefCell, ops::RangeInclusive, rc::Rc};

use anyhow::Result;
use zerocopy::IntoBytes;

use super::{Source, Step};
use crate::{
    report::Histogram,
    spill::{Spill, Texts},
    timeline::Timeline,
};

const STEPS_OF_A_PAGE: usize = 64;

/// Holds the full pages of all sequences, and the names of their steps.
pub struct Store {
    pages: RefCell<Spill>,
    texts: Rc<Texts>,
}

/// Holds the steps of one process, in order.
pub struct Sequence {
    /// The number of its table set, and its row id there.
    pub part: usize,
    pub process: i64,
    pub pid: i64,
    pub rank: Option<u32>,
    pub source: Source,
    /// Only timing divides its steps, so their kernels can vary from run to run.
    pub is_of_bursts: bool,
    /// By their kernels and times, its steps could as well be the layers of a model.
    pub may_be_layers: bool,
    /// What the names of its ranges have in common, such as `step N`.
    pub pattern: Option<String>,
    /// How many of the first steps are warm-up. At least one step is not.
    pub warm_up: u64,
    /// How many steps came before the first that is selected.
    skipped: u64,
    store: Rc<Store>,
    /// The first `from` of each full page, and its offset.
    full_pages: Vec<(u64, u64)>,
    last_page: Vec<Step>,
    /// The full page that was read last, which the next question is most likely about.
    open_page: RefCell<Vec<Step>>,
    walls: Histogram,
}

impl Store {
    pub fn shared(timeline: &Timeline) -> Rc<Self> {
        Rc::new(Self {
            pages: RefCell::default(),
            texts: timeline.texts.clone(),
        })
    }
}

impl Sequence {
    pub(super) fn new(
        timeline: &Timeline,
        process: u32,
        source: Source,
        store: &Rc<Store>,
    ) -> Self {
        let process = &timeline.names.processes[process as usize];
        Self {
            part: process.part,
            process: process.id,
            pid: process.pid,
            rank: process.rank,
            source,
            is_of_bursts: false,
            may_be_layers: false,
            pattern: None,
            warm_up: 0,
            skipped: 0,
            store: store.clone(),
            full_pages: Vec::new(),
            last_page: Vec::new(),
            open_page: RefCell::default(),
            walls: Histogram::default(),
        }
    }

    /// Numbers the step, and lets it begin no sooner than the one before it has ended.
    pub(super) fn push(&mut self, mut step: Step) -> Result<()> {
        step.index = self.count();
        if let Some(previous) = self.last_page.last() {
            step.start = step.start.max(previous.end);
        }
        step.end = step.end.max(step.start);
        if self.last_page.len() == STEPS_OF_A_PAGE {
            let mut pages = self.store.pages.borrow_mut();
            let offset = pages.append(self.last_page.as_bytes())?;
            self.full_pages.push((self.last_page[0].from, offset));
            self.last_page.clear();
        }
        self.walls.add(step.wall_ns());
        self.last_page.push(step);
        Ok(())
    }

    /// The first steps are warm-up for as long as each takes over one and a half times the median.
    pub(super) fn find_warm_up(&mut self) -> Result<()> {
        let walls = std::mem::take(&mut self.walls);
        let median = walls.gpu_time().map_or(0, |time| time.p50_ns);
        while let Some(step) = self.get(self.warm_up)?
            && step.wall_ns() > median.saturating_add(median / 2)
        {
            self.warm_up += 1;
        }
        Ok(())
    }

    /// Some of its steps. If all of those are warm-up, none counts as such.
    pub(super) fn only(&self, numbers: &RangeInclusive<u64>) -> Result<Self> {
        let skipped = *numbers.start();
        let mut part = Self {
            pattern: self.pattern.clone(),
            warm_up: self.warm_up.saturating_sub(skipped),
            skipped,
            store: self.store.clone(),
            full_pages: Vec::new(),
            last_page: Vec::new(),
            open_page: RefCell::default(),
            walls: Histogram::default(),
            ..*self
        };
        for index in numbers.clone() {
            let Some(step) = self.get(index)? else { break };
            part.push(step)?;
        }
        if part.warm_up >= part.count() {
            part.warm_up = 0;
        }
        Ok(part)
    }

    /// The number that users know a step by.
    pub fn number(&self, step: &Step) -> u64 {
        self.skipped + step.index
    }

    /// How many steps there are, warm-up included.
    pub fn count(&self) -> u64 {
        (self.full_pages.len() * STEPS_OF_A_PAGE + self.last_page.len()) as u64
    }

    pub fn get(&self, index: u64) -> Result<Option<Step>> {
        if index >= self.count() {
            return Ok(None);
        }
        let index = index as usize;
        self.with_page(index / STEPS_OF_A_PAGE, |page| {
            Some(page[index % STEPS_OF_A_PAGE])
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<Step>> {
        (0..self.count()).filter_map(|index| self.get(index).transpose())
    }

    /// The step whose `from..until` holds the time.
    pub fn at(&self, time: u64) -> Result<Option<Step>> {
        let pages_before = match self.last_page.first() {
            Some(first) if first.from <= time => self.full_pages.len(),
            _ => (self.full_pages.partition_point(|&(from, _)| from <= time)).saturating_sub(1),
        };
        self.with_page(pages_before, |page| {
            let begun = &page[..page.partition_point(|step| step.from <= time)];
            begun.last().filter(|step| time < step.until).copied()
        })
    }

    /// The text of its range, or else as in `step 7`.
    pub fn name(&self, step: &Step) -> Result<String> {
        if step.name.is_empty() {
            return Ok(format!("step {}", self.number(step)));
        }
        self.store.texts.get(step.name)
    }

    pub fn is_warm_up(&self, step: &Step) -> bool {
        step.index < self.warm_up
    }

    fn with_page<T>(&self, number: usize, look: impl FnOnce(&[Step]) -> T) -> Result<T> {
        let Some(&(_, offset)) = self.full_pages.get(number) else {
            return Ok(look(&self.last_page));
        };
        let mut page = self.open_page.borrow_mut();
        let first_index = (number * STEPS_OF_A_PAGE) as u64;
        if page.first().is_none_or(|step| step.index != first_index) {
            page.resize(STEPS_OF_A_PAGE, Step::default());
            let pages = self.store.pages.borrow();
            pages.read(offset, page.as_mut_bytes())?;
        }
        Ok(look(&page))
    }
}
