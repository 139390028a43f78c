//! The WordPiece tokenizer of the original BERT, with a vocabulary that is read or learnt from
//! text.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{
    Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
};

use crate::{Error, Result, text};

const SPECIAL_TOKENS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

/// A list of word pieces. A piece's index in it is its id.
pub struct Vocabulary {
    pieces: Vec<String>,
    model: WordPiece,
    lowercase: bool,
    /// The ids that frame and mask a sequence.
    pub special: SpecialIds,
}

/// The ids of `[CLS]`, `[SEP]` and `[MASK]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type's comment names them")]
pub struct SpecialIds {
    pub start: u32,
    pub end: u32,
    pub mask: u32,
}

impl Vocabulary {
    /// Reads a `vocab.txt`.
    pub fn read(path: &Path) -> Result<Self> {
        let pieces = text::read(path)?;
        let pieces = pieces
            .trim_end()
            .lines()
            .map(|piece| piece.trim_end().to_owned());
        Self::new(pieces.collect()).map_err(|error| Error::file(path, error))
    }

    /// At most `size` pieces: the characters of `text`, then its most frequent words and endings.
    /// The trainer in `tokenizers` breaks ties by hash order, so runs would not repeat with it.
    pub fn learn(text: &str, size: usize) -> Result<Self> {
        let mut spellings = HashMap::<&str, usize>::new();
        for spelling in text.split_whitespace() {
            *spellings.entry(spelling).or_default() += 1;
        }
        let mut counts = BTreeMap::<String, usize>::new();
        for (spelling, count) in spellings {
            for word in words(spelling, true).map_err(Error::Tokenizer)? {
                let letters = word.chars().flat_map(|c| [c.to_string(), format!("##{c}")]);
                let endings = word
                    .char_indices()
                    .rev()
                    .take(3)
                    .skip(1)
                    .filter(|&(at, _)| at > 2);
                let endings = endings.map(|(at, _)| format!("##{}", &word[at..]));
                for piece in letters.chain(endings).chain([word.clone()]) {
                    *counts.entry(piece).or_default() += count;
                }
            }
        }
        let mut ranked: Vec<_> = counts.into_iter().collect();
        let is_one_letter =
            |piece: &str| piece.strip_prefix("##").unwrap_or(piece).chars().count() == 1;
        ranked.sort_by_key(|(piece, count)| Reverse((is_one_letter(piece), *count)));
        let learnt = ranked.into_iter().map(|(piece, _)| piece);
        let pieces = SPECIAL_TOKENS.map(String::from).into_iter().chain(learnt);
        Self::new(pieces.take(size).collect()).map_err(Error::Tokenizer)
    }

    fn new(pieces: Vec<String>) -> tokenizers::Result<Self> {
        let ids = WordPiece::read_bytes(pieces.join("\n").as_bytes())?;
        let model = WordPiece::builder().vocab(ids).build()?;
        let id = |piece| model.token_to_id(piece).ok_or(format!("it has no {piece}"));
        id("[UNK]")?;
        let special = SpecialIds {
            start: id("[CLS]")?,
            end: id("[SEP]")?,
            mask: id("[MASK]")?,
        };
        Ok(Self {
            lowercase: id("A").is_err(),
            pieces,
            model,
            special,
        })
    }

    /// The pieces, in the order of their ids.
    pub fn pieces(&self) -> &[String] {
        &self.pieces
    }

    /// The ids of `text`. No piece spans white space, so each spelling is split only once.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (mut ids, mut known) = (Vec::new(), HashMap::<_, Vec<u32>>::new());
        for spelling in text.split_whitespace() {
            ids.extend_from_slice(match known.entry(spelling) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(self.split(spelling).map_err(Error::Tokenizer)?)
                }
            });
        }
        Ok(ids)
    }

    fn split(&self, spelling: &str) -> tokenizers::Result<Vec<u32>> {
        let mut ids = Vec::new();
        for word in words(spelling, self.lowercase)? {
            ids.extend(self.model.tokenize(&word)?.iter().map(|piece| piece.id));
        }
        Ok(ids)
    }
}

/// Normalises `text` and splits it at white space and punctuation.
fn words(text: &str, lowercase: bool) -> tokenizers::Result<Vec<String>> {
    let normalizer = BertNormalizer::new(true, true, None, lowercase);
    let mut text = PreTokenizedString::from(text);
    text.normalize(|part| normalizer.normalize(part))?;
    BertPreTokenizer.pre_tokenize(&mut text)?;
    let splits = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
    Ok(splits
        .into_iter()
        .map(|(word, ..)| word.to_owned())
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unseen_words_are_spelled_from_pieces() {
        let vocabulary =
            Vocabulary::learn("Timing the layer, then the step's timing.", 200).unwrap();
        let ids = vocabulary.encode("The LAYERING, é\u{feff} z").unwrap();
        let pieces: Vec<_> = ids
            .iter()
            .map(|&id| &vocabulary.pieces()[id as usize])
            .collect();
        assert_eq!(pieces, ["the", "layer", "##ing", ",", "e", "[UNK]"]);
    }

    #[test]
    fn the_built_in_text_fills_the_tiny_models_vocabulary() {
        let (text, size) = (text::built_in(), crate::config::Config::tiny().vocab_size);
        let vocabulary = Vocabulary::learn(&text, size).unwrap();
        assert_eq!(vocabulary.pieces().len(), size);
        // The longest sequence, of 512 tokens, fits in both the training and the validation text.
        assert!(vocabulary.encode(&text).unwrap().len() > 2 * 512);
    }
}
