//! Candle's BERT, running on weights that PyTorch loaded.

#[pyo3::pymodule]
mod dlbridge_bert {
    use candle_core::{DType, Device, Tensor};
    use candle_nn::VarBuilder;
    use candle_transformers::models::bert::BertModel;
    use dlbridge::python::NamedTensors;
    use dlbridge::{DlTensor, Error};
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pyclass(frozen)]
    struct Bert(BertModel);

    #[pymethods]
    impl Bert {
        /// Borrows the tensors of a `state_dict()`, or copies them for comparison.
        #[new]
        #[pyo3(signature = (weights, config, *, copy=false))]
        fn new(weights: NamedTensors, config: &str, copy: bool) -> PyResult<Self> {
            let config = serde_json::from_str(config).map_err(|why| PyValueError::new_err(why.to_string()))?;
            let tensors = if copy {
                weights
                    .into_iter()
                    .map(|(name, weight)| Ok((name, weight.try_into()?)))
                    .collect::<Result<_, Error>>()?
            } else {
                // SAFETY: BERT only reads its weights, and the caller does not train them during a call.
                unsafe { dlbridge::candle::lend_all(weights, &Device::Cpu) }?
            };
            let model = BertModel::load(VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu), &config);
            Ok(Self(model.map_err(Error::from)?))
        }

        /// The hidden state of each token.
        fn __call__(&self, py: Python<'_>, ids: DlTensor, mask: DlTensor) -> Result<DlTensor, Error> {
            let (ids, mask) = (Tensor::try_from(ids)?, Tensor::try_from(mask)?);
            py.detach(|| self.0.forward(&ids, &ids.zeros_like()?, Some(&mask)))?.try_into()
        }
    }
}
