// Plays two clips in step, from one clock. Each clip is a sheet of frames in rows.

const SPEEDS = [0.125, 0.25, 0.5, 1, 2, 4];
const REST_SECONDS = 0.4; // on the last frame, so that the loop's start can be seen

export class Player {
  paused = false;
  speed = 1;
  length = 1;
  #sheets = [];
  #time = 0; // in frames
  #drawn = -1;
  #lastTick = 0;

  constructor(canvases, fps, onChange) {
    Object.assign(this, { canvases, fps, onChange });
    new ResizeObserver(() => this.#fit()).observe(canvases[0].parentElement);
    requestAnimationFrame(this.#tick);
  }

  get frame() {
    return Math.min(Math.floor(this.#time), this.length - 1);
  }

  show(sheets) {
    for (const { image } of this.#sheets) image.close(); // a large clip takes about 100 MB
    this.#sheets = sheets;
    this.length = Math.max(1, ...sheets.map((sheet) => sheet.frames));
    this.#time = 0;
    this.paused = false;
    this.canvases.forEach((canvas, side) => {
      canvas.width = sheets[side]?.width ?? 0;
      canvas.height = sheets[side]?.height ?? 0;
      canvas.parentElement.classList.remove("ended");
    });
    this.#fit();
    this.#draw();
  }

  togglePause() {
    this.paused = !this.paused;
    this.onChange();
  }

  seek(frame) {
    this.paused = true;
    this.#time = (frame + this.length) % this.length;
    this.#draw();
  }

  changeSpeed(steps) {
    this.speed = SPEEDS[SPEEDS.indexOf(this.speed) + steps] ?? this.speed;
    this.onChange();
  }

  // A whole number of screen pixels for each of the clip's keeps edges sharp, where it costs little room.
  #fit() {
    for (const canvas of this.canvases) {
      if (!canvas.width) continue;
      const { clientWidth, clientHeight } = canvas.parentElement;
      const most = devicePixelRatio * Math.min(clientWidth / canvas.width, clientHeight / canvas.height);
      const scale = (most < 8 ? most : Math.floor(most)) / devicePixelRatio;
      canvas.style.width = `${canvas.width * scale}px`;
      canvas.style.height = `${canvas.height * scale}px`;
      canvas.style.imageRendering = most < 2 ? "auto" : "";
    }
  }

  #tick = (now) => {
    const seconds = Math.min((now - this.#lastTick) / 1000, 0.1); // a hidden tab gets no ticks
    this.#lastTick = now;
    if (!this.paused) {
      this.#time += seconds * this.fps * this.speed;
      if (this.#time >= this.length + REST_SECONDS * this.fps * this.speed) this.#time = 0;
      if (this.frame !== this.#drawn) this.#draw();
    }
    requestAnimationFrame(this.#tick);
  };

  #draw() {
    this.#drawn = this.frame;
    this.#sheets.forEach(({ image, frames, width, height }, side) => {
      const frame = Math.min(this.frame, frames - 1);
      this.canvases[side].parentElement.classList.toggle("ended", this.frame >= frames);
      const columns = image.width / width;
      const [x, y] = [(frame % columns) * width, Math.floor(frame / columns) * height];
      this.canvases[side].getContext("2d").drawImage(image, x, y, width, height, 0, 0, width, height);
    });
    this.onChange();
  }
}
