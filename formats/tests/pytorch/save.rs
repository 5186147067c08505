//! Writes files as `torch.save` lays them out. The conformance suite reads the real thing.

/// A tensor's name, the number of its storage, its offset, its shape and its strides.
pub type View<'a> = (&'a str, usize, usize, &'a [usize], &'a [usize]);

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn integer(number: usize) -> Vec<u8> {
    [&b"\x8a\x08"[..], &(number as u64).to_le_bytes()].concat()
}

/// `class` is a storage class of `torch`.
pub fn pickle(class: &str, views: &[View]) -> Vec<u8> {
    let sizes = |sizes: &[usize]| {
        [vec![b'('], sizes.iter().flat_map(|&size| integer(size)).collect(), vec![b't']].concat()
    };
    let mut pickle = b"\x80\x02ccollections\nOrderedDict\nq\0)R(".to_vec();
    for &(name, storage, offset, shape, strides) in views {
        let parts = [
            text(name),
            b"ctorch._utils\n_rebuild_tensor_v2\n((".to_vec(),
            text("storage"),
            format!("ctorch\n{class}\n").into_bytes(),
            text(&storage.to_string()),
            text("cpu"),
            b"K\0tQ".to_vec(),
            integer(offset),
            sizes(shape),
            sizes(strides),
            b"\x89h\0)RtR".to_vec(),
        ];
        pickle.extend(parts.concat());
    }
    pickle.extend(b"u.");
    pickle
}

/// Little-endian fields, each a width in bytes and a value.
fn record(mark: &[u8], fields: &[(usize, usize)]) -> Vec<u8> {
    let bytes =
        fields.iter().flat_map(|&(width, value)| (value as u128).to_le_bytes().into_iter().take(width));
    mark.iter().copied().chain(bytes).collect()
}

/// An archive without checksums. With `zip64`, every size and offset is stored as in a file over 4 GiB.
pub fn archive(pickle: &[u8], storages: &[Vec<u8>], zip64: bool) -> Vec<u8> {
    let narrow = |value| if zip64 { usize::MAX } else { value };
    let stored = storages.iter().enumerate().map(|(key, bytes)| (format!("model/data/{key}"), &bytes[..]));
    let mut file = Vec::new();
    let mut directory = Vec::new();
    for (name, bytes) in [("model/data.pkl".to_owned(), pickle)].into_iter().chain(stored) {
        let at = file.len();
        let size = bytes.len();
        let name = name.as_bytes();
        let padding = record(b"FB", &[(2, 3), (3, 0)]);
        let header = record(b"PK\x03\x04", &[(14, 0), (8, 0), (2, name.len()), (2, padding.len())]);
        file.extend([&header, name, &padding, bytes].concat());
        let wide =
            if zip64 { record(b"\x01\0", &[(2, 24), (8, size), (8, size), (8, at)]) } else { Vec::new() };
        let fields = [
            (16, 0),
            (4, narrow(size)),
            (4, narrow(size)),
            (2, name.len()),
            (2, wide.len()),
            (10, 0),
            (4, narrow(at)),
        ];
        directory.extend([&record(b"PK\x01\x02", &fields), name, &wide].concat());
    }
    let at = file.len();
    let size = directory.len();
    let count = storages.len() + 1;
    file.extend(directory);
    if zip64 {
        file.extend(record(b"PK\x06\x06", &[(8, 44), (12, 0), (8, count), (8, count), (8, size), (8, at)]));
        file.extend(record(b"PK\x06\x07", &[(4, 0), (8, at + size), (4, 1)]));
    }
    let fields = [(4, 0), (2, narrow(count)), (2, narrow(count)), (4, narrow(size)), (4, narrow(at)), (2, 0)];
    [file, record(b"PK\x05\x06", &fields)].concat()
}
