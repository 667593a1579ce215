//! Checkpoints in the manner of PyTorch before 0.4 under Python 2, which no PyTorch of today writes. Their tensors
//! are overlapping views of one storage, so a whole network takes little room.

use std::io::{Cursor, Write};

use facekiln::backend::NamedTensors;
use facekiln::tape::Network;

const STORAGE: usize = 30_000;
const STRIDES: [usize; 4] = [7, 3, 2, 1];

/// The values that the views hold.
pub fn tensors(network: &Network) -> NamedTensors {
    let mut tensors = NamedTensors::default();
    for (offset, it) in network.parameters().iter().enumerate() {
        let value = |mut index: usize| {
            let mut position = offset;
            for (size, stride) in it.dimensions.iter().zip(STRIDES).rev() {
                position += index % size * stride;
                index /= size;
            }
            stored(position)
        };
        tensors.insert(it.name.clone(), &it.dimensions, (0..it.elements()).map(value).collect());
    }
    tensors
}

fn stored(position: usize) -> f32 {
    (position % 101) as f32 / 1e4
}

fn storage() -> Vec<u8> {
    (0..STORAGE).flat_map(|position| stored(position).to_le_bytes()).collect()
}

pub fn text(text: &str) -> Vec<u8> {
    [&[b'U', text.len() as u8], text.as_bytes()].concat()
}

fn number(number: usize) -> Vec<u8> {
    [&b"J"[..], &(number as i32).to_le_bytes()].concat()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(".into()].into_iter().chain(items).chain([b"t".into()]).flatten().collect()
}

pub fn dict<'a>(entries: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Vec<u8> {
    let entries = entries.into_iter().flat_map(|(key, value)| [text(key), value]);
    [b"}(".into()].into_iter().chain(entries).chain([b"u".into()]).flatten().collect()
}

pub fn call(module: &str, name: &str, arguments: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [format!("c{module}\n{name}\n").into(), tuple(arguments), b"R".into()].concat()
}

pub fn view(offset: usize, dimensions: &[usize], strides: &[usize]) -> Vec<u8> {
    let kind = b"ctorch\nFloatStorage\n".into();
    let storage = tuple([text("storage"), kind, text("0"), text("cuda:0"), number(STORAGE), b"N".into()]);
    let [dimensions, strides] = [dimensions, strides].map(|it| tuple(it.iter().copied().map(number)));
    call(
        "torch._utils",
        "_rebuild_tensor",
        [[storage, b"Q".into()].concat(), number(offset), dimensions, strides],
    )
}

/// An `OrderedDict` of the network's tensors and `more`, which replace those of the same name.
pub fn state_dict(network: &Network, prefix: &str, more: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let own = network.parameters().iter().enumerate().map(|(offset, it)| {
        (format!("{prefix}{}", it.name), view(offset, &it.dimensions, &STRIDES[..it.dimensions.len()]))
    });
    let all = own.chain(more.iter().map(|(name, value)| (name.to_string(), value.clone())));
    call("collections", "OrderedDict", [tuple(all.map(|(name, value)| tuple([text(&name), value])))])
}

/// What LightCNN's training saves.
pub fn checkpoint(state_dict: Vec<u8>) -> Vec<u8> {
    let optimizer = dict([("state", dict([("0", dict([("momentum_buffer", view(0, &[5], &[1]))]))]))]);
    let (epoch, arch, best) = (number(80), text("LightCNN"), view(0, &[], &[]));
    dict([
        ("epoch", epoch),
        ("arch", arch),
        ("state_dict", state_dict),
        ("prec1", best),
        ("optimizer", optimizer),
    ])
}

fn whole(object: &[u8]) -> Vec<u8> {
    [b"\x80\x02", object, b"."].concat()
}

pub fn legacy(object: &[u8]) -> Vec<u8> {
    let magic = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let (system, keys) = (dict([("little_endian", b"\x88".into())]), b"]U\x010a");
    let pickles = [magic, &number(1001)[..], &system, object, keys].map(whole).concat();
    [pickles, (STORAGE as i64).to_le_bytes().into(), storage()].concat()
}

pub fn zip(object: &[u8]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in
        [("a/data.pkl", whole(object)), ("a/data/0", storage()), ("a/version", b"3\n".into())]
    {
        writer.start_file(name, options).unwrap();
        writer.write_all(&bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}
