//! Drawn faces, for trying things out with no data at hand.

use rayon::prelude::*;

use super::framing::bt601;
use super::{Dataset, Framing};
use crate::random::{Purpose, Random};
use crate::tape::Shape;

/// Draws `images_each` portraits of each of `people` people, who keep their looks as pose and light vary.
pub fn generated_faces(people: usize, images_each: usize, framing: Framing, seed: u64) -> Dataset {
    let labels: Vec<usize> = (0..people * images_each).map(|index| index / images_each).collect();
    let mut pixels = vec![0; labels.len() * framing.stored.elements()];
    pixels.par_chunks_mut(framing.stored.elements()).zip(&labels).enumerate().for_each(
        |(index, (image, &person))| {
            let draws = |index: usize| Random::new(seed, Purpose::GeneratedFaces, index as u64);
            photograph(&looks(&mut draws(2 * person)), &mut draws(2 * index + 1), framing.stored, image);
        },
    );
    let digits = people.to_string().len();
    let classes = (1..=people).map(|person| format!("person{person:0digits$}")).collect();
    Dataset::new(classes, labels, framing, pixels)
}

type Colour = [f64; 3];

/// One patch of a face. The picture spans −1 to 1 each way, and each patch is mirrored about x = 0.
struct Ellipse {
    centre: [f64; 2],
    radii: [f64; 2],
    colour: Colour,
}

impl Ellipse {
    /// How much of a pixel of this size, at this point, the patch covers.
    fn coverage(&self, [x, y]: [f64; 2], pixel_size: f64) -> f64 {
        let scaled = [(x.abs() - self.centre[0]) / self.radii[0], (y - self.centre[1]) / self.radii[1]];
        let inside = 1.0 - (scaled[0] * scaled[0] + scaled[1] * scaled[1]).sqrt();
        (0.5 + inside * self.radii[0].min(self.radii[1]) / pixel_size).clamp(0.0, 1.0)
    }
}

fn between(random: &mut Random, low: f64, high: f64) -> f64 {
    low + (high - low) * random.uniform()
}

/// One person's patches, from the back to the front.
fn looks(random: &mut Random) -> Vec<Ellipse> {
    let mut draw = |low, high| between(random, low, high);
    let tinted = |tint: Colour, level: f64| tint.map(|part| part * level);
    let skin = tinted([1.0, 0.8, 0.66], draw(0.45, 1.0));
    let hair = tinted([1.0, 0.82, 0.6], draw(0.03, 0.6));
    let head = [draw(0.48, 0.7), draw(0.66, 0.84)];
    let (eye, eye_size) = ([draw(0.19, 0.33), draw(-0.22, -0.04)], draw(0.08, 0.15));
    let mouth = draw(0.38, 0.55);

    let mut patches = Vec::new();
    let mut paint = |centre, radii, colour| patches.push(Ellipse { centre, radii, colour });
    paint([0.0, draw(-0.3, 0.0)], [head[0] + draw(0.03, 0.2), draw(0.65, 0.95)], hair);
    paint([0.0, 0.05], head, skin);
    paint([0.0, -head[1] + 0.1], [head[0] * draw(0.5, 0.95), draw(0.08, 0.34)], hair);
    if draw(0.0, 1.0) < 0.35 {
        paint([0.0, mouth + 0.1], [head[0] * 0.65, draw(0.2, 0.3)], hair);
    }
    if draw(0.0, 1.0) < 0.35 {
        paint(eye, [eye_size + 0.08, eye_size + 0.04], [0.08; 3]);
        paint(eye, [eye_size + 0.04, eye_size], skin);
    }
    paint([eye[0], eye[1] - draw(0.13, 0.22)], [draw(0.09, 0.17), draw(0.02, 0.05)], hair);
    paint(eye, [eye_size, eye_size * 0.55], [0.95; 3]);
    paint(eye, [eye_size * 0.45; 2], [0.1, draw(0.1, 0.4), draw(0.1, 0.5)]);
    paint([0.0, draw(0.12, 0.22)], [draw(0.05, 0.13), draw(0.08, 0.16)], tinted(skin, 0.72));
    paint([0.0, mouth], [draw(0.12, 0.3), draw(0.03, 0.08)], tinted([0.7, 0.22, 0.25], draw(0.5, 1.0)));
    patches
}

fn photograph(patches: &[Ellipse], random: &mut Random, shape: Shape, image: &mut [u8]) {
    let mut draw = |low, high| between(random, low, high);
    let (shift, zoom) = ([draw(-0.07, 0.07), draw(-0.07, 0.07)], draw(0.94, 1.08));
    let (sine, cosine) = draw(-0.12, 0.12).sin_cos();
    let (backdrop, exposure, side_light) = (draw(0.3, 0.5), draw(0.9, 1.1), draw(-0.15, 0.15));
    let pixel_size = 2.0 / shape.height.min(shape.width) as f64;
    let coordinate = |position: usize, side: usize| (2 * position + 1) as f64 / side as f64 - 1.0;

    for (index, pixel) in image.chunks_exact_mut(shape.channels).enumerate() {
        let x = coordinate(index % shape.width, shape.width) - shift[0];
        let y = coordinate(index / shape.width, shape.height) - shift[1];
        let point = [(cosine * x - sine * y) * zoom, (sine * x + cosine * y) * zoom];
        let colour = patches.iter().fold([backdrop; 3], |behind, patch| {
            let coverage = patch.coverage(point, pixel_size);
            std::array::from_fn(|part| behind[part] + coverage * (patch.colour[part] - behind[part]))
        });
        let grain = draw(-0.02, 0.02);
        let bytes = colour.map(|part| ((part * (exposure + side_light * x) + grain) * 255.0).round() as u8);
        match pixel {
            [grey] => *grey = bt601(bytes[0], bytes[1], bytes[2]),
            _ => pixel.iter_mut().zip(bytes).for_each(|(channel, byte)| *channel = byte),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faces_depend_on_the_seed_alone_and_have_any_shape() {
        let framing = Framing::exact(Shape::new(16, 48, 3));
        let faces = generated_faces(10, 2, framing, 5);
        assert_eq!(faces, generated_faces(10, 2, framing, 5));
        assert_ne!(faces.pixels, generated_faces(10, 2, framing, 6).pixels);
        assert_eq!(faces.images().len(), 20);
        assert!(faces.classes.is_sorted());
    }

    #[test]
    fn most_faces_are_nearest_to_another_of_the_same_person() {
        let faces = generated_faces(16, 8, Framing::exact(Shape::new(32, 32, 1)), 0);
        let images: Vec<&[u8]> = faces.images().collect();
        let distance =
            |a: &[u8], b: &[u8]| a.iter().zip(b).map(|(a, &b)| u32::from(a.abs_diff(b))).sum::<u32>();
        let recognised = (0..images.len()).filter(|&own| {
            let others = (0..images.len()).filter(|&other| other != own);
            let nearest = others.min_by_key(|&other| distance(images[own], images[other])).unwrap();
            faces.labels[nearest] == faces.labels[own]
        });
        assert!(recognised.count() > images.len() * 3 / 4);
    }
}
