// Attached images. They are too large for localStorage, so a message holds their keys in IndexedDB.

const LONGEST_SIDE = 2048;
const urls = new Map(); // by key. It also serves if the browser stores nothing

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function stored(action) {
  const opening = indexedDB.open("kilnlm");
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  const database = await settled(opening);
  try {
    return await settled(action(database.transaction("images", "readwrite").objectStore("images")));
  } finally {
    database.close();
  }
}

// The browser turns a photo upright, and reads formats that the server does not. Returns the image's key.
export async function keepImage(file, onUnstored) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  const key = crypto.getRandomValues(new Uint32Array(2)).join("-");
  urls.set(key, canvas.toDataURL("image/jpeg", 0.92));
  await stored((images) => images.put(urls.get(key), key)).catch(onUnstored);
  return key;
}

// A data URL, or undefined if the image is lost.
export async function imageUrl(key) {
  if (!urls.has(key)) urls.set(key, await stored((images) => images.get(key)).catch(() => undefined));
  return urls.get(key);
}

export function thumbnail(key) {
  const image = Object.assign(new Image(), { alt: "Attached image" });
  imageUrl(key).then((url) => url && (image.src = url));
  return image;
}

export function forgetImages(keys) {
  for (const key of keys) {
    urls.delete(key);
    stored((images) => images.delete(key)).catch(() => {});
  }
}
