//! Checks that the files hold the last page of every paginated list, so that a bill does not
//! silently leave out jobs or fees.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_meter_input::{Error, invalid};
use serde_json::Value;

/// The pages that [`parse_messages`](crate::parse_messages) has seen so far.
#[derive(Default)]
pub struct Pagination {
    /// By the kind and the parent of their items. Empty pages, which show neither, are under `""`.
    lists: BTreeMap<String, List>,
    /// Each of these can be the last page of any one list.
    empty_last_pages: usize,
}

#[derive(Default)]
struct List {
    /// The first file with a page that is not the last.
    unfinished_in: Option<PathBuf>,
    has_last_page: bool,
}

impl Pagination {
    /// Notes a page of the file `path`. `field` is the one that holds its items.
    pub(crate) fn add(&mut self, page: &Value, field: Option<&str>, path: &Path) {
        let token = page["nextPageToken"].as_str();
        let is_last = token.is_none_or(str::is_empty);
        let name = list_name(page, field);
        if name.is_none() && is_last {
            self.empty_last_pages += 1;
            return;
        }
        let list = self.lists.entry(name.unwrap_or_default()).or_default();
        list.has_last_page |= is_last;
        if !is_last {
            list.unfinished_in.get_or_insert_with(|| path.to_owned());
        }
    }

    /// Fails if a list continues past the pages that were read.
    pub fn check_complete(&self) -> Result<(), Error> {
        // An empty page may belong to any list, so it needs an end only if there is no other list.
        let mut unfinished = self
            .lists
            .iter()
            .filter(|(name, list)| {
                !list.has_last_page && (!name.is_empty() || self.lists.len() == 1)
            })
            .filter_map(|(_, list)| list.unfinished_in.as_ref());
        match unfinished.nth(self.empty_last_pages) {
            Some(path) => Err(invalid!(
                "{}: it has a nextPageToken, and the list's last page is missing. Fetch pages \
                 until one has no token, and give them all",
                path.display()
            )),
            None => Ok(()),
        }
    }
}

/// Identifies the list that a page belongs to, if the page shows that.
fn list_name(page: &Value, field: Option<&str>) -> Option<String> {
    let Some((field, first)) = field.and_then(|field| Some((field, page[field].get(0)?))) else {
        // Only Cloud Monitoring's pages have a unit.
        return page.get("unit").map(|_| "timeSeries ".to_owned());
    };
    let name = first["name"].as_str().unwrap_or_default();
    let (parent, _) = name.rsplit_once('/').unwrap_or_default();
    Some(format!("{field} {parent}"))
}
