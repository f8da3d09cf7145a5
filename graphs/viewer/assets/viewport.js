// Zooming and panning.

const DRAG = 4; // pixels, below which a press is a click
const LEAST_FIT = 0.05;

export class Viewport {
  /** `moved` is given the transform. `clicked` is given the pointer's event. */
  constructor(element, moved, clicked) {
    Object.assign(this, { element, moved, x: 0, y: 0, scale: 1, fitted: true });
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    element.addEventListener("pointerdown", (down) => down.button === 0 && this.drag(down, clicked));
  }

  set(x, y, scale, fitted = false) {
    Object.assign(this, { x, y, scale, fitted });
    this.moved(`translate(${x} ${y}) scale(${scale})`);
  }

  fit({ width, height }) {
    const { clientWidth, clientHeight } = this.element;
    const scale = Math.max(LEAST_FIT, Math.min(1, clientWidth / width, clientHeight / height));
    this.set((clientWidth - scale * width) / 2, (clientHeight - scale * height) / 2, scale, true);
  }

  /** About a point of the element, by default its middle. */
  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const ratio = Math.min(6, Math.max(LEAST_FIT, this.scale * factor)) / this.scale;
    this.set(x - ratio * (x - this.x), y - ratio * (y - this.y), this.scale * ratio);
  }

  bringIn({ x, y }) {
    const { clientWidth, clientHeight } = this.element;
    const [left, top] = [this.x + this.scale * x, this.y + this.scale * y];
    if (left > 0 && left < clientWidth && top > 0 && top < clientHeight) return;
    this.set(clientWidth / 2 - this.scale * x, clientHeight / 2 - this.scale * y, this.scale);
  }

  inPicture({ clientX, clientY }) {
    const { left, top } = this.element.getBoundingClientRect();
    return [(clientX - left - this.x) / this.scale, (clientY - top - this.y) / this.scale];
  }

  wheel(event) {
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 20 : 1);
    this.zoom(Math.exp(-pixels / (event.ctrlKey ? 100 : 500)), event.clientX - left, event.clientY - top);
  }

  drag(down, clicked) {
    const [start, ending] = [{ ...this }, new AbortController()];
    let dragged = false;
    const move = (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      dragged ||= Math.hypot(dx, dy) > DRAG;
      if (dragged) this.set(start.x + dx, start.y + dy, this.scale);
    };
    const release = () => {
      ending.abort();
      if (!dragged) clicked(down);
    };
    addEventListener("pointermove", move, { signal: ending.signal });
    addEventListener("pointerup", release, { signal: ending.signal });
    addEventListener("pointercancel", () => ending.abort(), { signal: ending.signal });
  }
}
