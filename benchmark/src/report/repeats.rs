//! What is said of a figure that was measured several times.

use super::{Figure, Unit};

pub fn median(unit: Unit, values: impl IntoIterator<Item = f64>) -> Figure {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let middle = values.get(values.len().saturating_sub(1) / 2).zip(values.get(values.len() / 2));
    Figure::new(unit, middle.map(|(low, high)| low.midpoint(*high)))
}

/// The highest value over the lowest. One value has no spread, rather than a small one.
pub fn spread(values: impl IntoIterator<Item = f64>) -> Figure {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    Figure::new(Unit::Ratio, if let [low, .., high] = values[..] { Some(high / low) } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_ignores_an_outlier_and_a_spread_shows_it() {
        let of = |values: &[f64]| (median(Unit::Count, values.to_vec()).value, spread(values.to_vec()).value);
        assert_eq!(of(&[100.0, 2.0, 3.0]), (Some(3.0), Some(50.0)));
        assert_eq!(of(&[4.0, 2.0]), (Some(3.0), Some(2.0)));
        assert_eq!([of(&[2.0]), of(&[])], [(Some(2.0), None), (None, None)]);
    }
}
