// Undoes `packed` in page_data.py.

const TYPES = { f4: Float32Array, f8: Float64Array, i4: Int32Array, u1: Uint8Array };

export async function unpack({ dtype, shape, packed }) {
  const text = atob(packed);
  const deflated = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) deflated[i] = text.charCodeAt(i);
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = TYPES[dtype].BYTES_PER_ELEMENT;
  const length = planes.length / width;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < width; plane++) {
    for (let i = 0; i < length; i++) bytes[i * width + plane] = planes[plane * length + i];
  }
  return Object.assign(new TYPES[dtype](bytes.buffer), { shape });
}

/** The table with each packed column unpacked. */
export async function unpackColumns(table) {
  const columns = Object.entries(table).map(async ([name, column]) => [
    name,
    column?.packed ? await unpack(column) : column,
  ]);
  return Object.fromEntries(await Promise.all(columns));
}

/** What lies at an index along the first axis. */
export function row(array, i) {
  const shape = array.shape.slice(1);
  const size = shape.reduce((a, b) => a * b, 1);
  return Object.assign(array.subarray(i * size, (i + 1) * size), { shape });
}
