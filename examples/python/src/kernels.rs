//! The arithmetic, which knows nothing of Python.

use dlbridge::ndarray::{ArrayRef1, ArrayRef2};
use num_traits::AsPrimitive;

pub fn rms_norm<'a, T: AsPrimitive<f64>>(x: &'a [T], weight: &'a [T], eps: f64) -> impl Iterator<Item = T> + 'a
where
    f64: AsPrimitive<T>,
{
    x.chunks(weight.len().max(1)).flat_map(move |row| {
        let mean_square = row.iter().map(|value| value.as_().powi(2)).sum::<f64>() / row.len() as f64;
        let scale = (mean_square + eps).sqrt().recip();
        row.iter().zip(weight).map(move |(value, weight)| (value.as_() * scale * weight.as_()).as_())
    })
}

pub fn nms(boxes: &ArrayRef2<f64>, scores: &ArrayRef1<f64>, iou: f64) -> Vec<bool> {
    let shared_area = |a: usize, b: usize| {
        let side = |i| (boxes[[a, i + 2]].min(boxes[[b, i + 2]]) - boxes[[a, i]].max(boxes[[b, i]])).max(0.);
        side(0) * side(1)
    };
    let overlap = |a, b| shared_area(a, b) > iou * (shared_area(a, a) + shared_area(b, b) - shared_area(a, b));
    let (mut order, mut keep) = (Vec::from_iter(0..scores.len()), vec![false; scores.len()]);
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    for (rank, &candidate) in order.iter().enumerate() {
        keep[candidate] = !order[..rank].iter().any(|&better| keep[better] && overlap(better, candidate));
    }
    keep
}
