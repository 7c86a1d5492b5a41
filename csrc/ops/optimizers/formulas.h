// Each rule's summary, formula and paper, for its operators' documentation and its builder's.
#pragma once

namespace opreg::optimizers::formulas {

constexpr const char* kSgd = R"(Gradient descent.

    p += lr g)";

constexpr const char* kMomentum =
    R"(Gradient descent with momentum. It subtracts, so `lr` is positive.

    u  = lr (1 - dampening) g
    m  = momentum m + u
    p -= nesterov ? momentum m + u : m

With `lr_inside=0`, `lr` multiplies the last line instead. The two differ once `lr` changes.

Polyak 1964, Some methods of speeding up the convergence of iteration methods. Sutskever et al.
2013, On the importance of initialization and momentum in deep learning.)";

constexpr const char* kLars =
    R"(Momentum with a rate that follows the parameter's norm over the gradient's.

    r  = clip(trust / (‖g‖ / ‖p‖ + weight_decay + offset), lr_min, lr_max)
    m  = momentum m + lr r g
    p += m

`‖g‖` is taken before weight decay. Where `‖p‖` is 0, `r` is 1 before clipping.

You, Gitman and Ginsburg 2017, Large batch training of convolutional networks.)";

constexpr const char* kWngrad =
    R"(Gradient descent whose one rate falls as the gradient's norms add up.

    p += lr g / (b + epsilon)
    b += ‖g‖² / (b + epsilon)

As in Caffe2, the sparse forms leave `epsilon` out of the second line.

Wu, Ward and Bottou 2018, WNGrad: learn the learning rate in gradient descent.)";

constexpr const char* kStorm = R"(Momentum whose rate and memory adapt to the gradient's norms.

    S += ‖g‖²
    r  = lr / ∛(beta + S)
    m  = g + (1 - momentum r²) (m - g)
    p += r m

Cutkosky and Orabona 2019, Momentum-based variance reduction in non-convex SGD.)";

constexpr const char* kAdadelta =
    R"(Adadelta: scales the gradient by the RMS of steps over that of gradients.

    v  = decay v + (1 - decay) g²
    s  = √((d + epsilon) / (v + epsilon)) g
    d  = decay d + (1 - decay) s²
    p += lr s

Zeiler 2012, ADADELTA: an adaptive learning rate method.)";

constexpr const char* kAdagrad = R"(Adagrad: divides the gradient by the root of its summed squares.

    v  = decay v + g²
    p += lr g / (√v + epsilon)

Duchi, Hazan and Singer 2011, Adaptive subgradient methods for online learning and stochastic
optimization.)";

constexpr const char* kRowWiseAdagrad = R"(Adagrad with one number of state for each row.

    v += mean(g²)
    p += lr g / (√v + epsilon)

Given a `counter` from RowWiseCounter, the sparse forms multiply a row's weight decay by
`counter_halflife / counter`. The rule is Caffe2's, after Duchi, Hazan and Singer 2011.)";

constexpr const char* kRmsProp = R"(RMSProp: divides the gradient by its running RMS, with momentum.

    v  = decay v + (1 - decay) g²
    m  = momentum m + lr g / √(v + epsilon)
    p += m

Tieleman and Hinton 2012, Neural networks for machine learning, lecture 6.5.)";

constexpr const char* kFtrl = R"(FTRL-Proximal, whose L1 term makes weights exactly zero.

    z += g - (√(n + g²) - √n) / alpha · p
    n += g²
    p  = |z| ≤ lambda1 ? 0 : (sign(z) lambda1 - z) / ((beta + √n) / alpha + lambda2)

McMahan et al. 2013, Ad click prediction: a view from the trenches.)";

constexpr const char* kAdam = R"(Adam: the gradient's mean over its RMS.

    m  = beta1 m + (1 - beta1) g
    v  = beta2 v + (1 - beta2) g²
    s  = √(1 - beta2^t) / (1 - beta1^t) · m / (√v + epsilon)
    p += lr s

With `enableRAdam`, let `R = 2 / (1 - beta2) - 1` and `r = R - 2t beta2^t / (1 - beta2^t)`. While
`r < 5`, `s` is `m / (1 - beta1^t)`. Later it is multiplied by `√((r-4)(r-2)R / ((R-4)(R-2)r))`.

Kingma and Ba 2015, Adam: a method for stochastic optimization. Liu et al. 2020, On the variance of
the adaptive learning rate and beyond.)";

constexpr const char* kAdamW = R"(Adam whose weight decay bypasses the moments.

    p += lr (s + weight_decay p), where s is Adam's

Loshchilov and Hutter 2019, Decoupled weight decay regularization.)";

constexpr const char* kRowWiseAdam = R"(Adam with one second moment for each row.

    v = beta2 v + (1 - beta2) mean(g²), and the rest is as in Adam

The rule is Caffe2's, after Kingma and Ba 2015.)";

constexpr const char* kSmartDecayAdam = R"(Adam in which a row makes up for steps it sat out.

    k  = t - last_seen
    c  = (beta1 + … + beta1^(k-1)) m
    m  = beta1^k m + (1 - beta1) g
    v  = beta2^k v + (1 - beta2) g²
    p += lr (c + m) / (√v + epsilon)

The rule is Caffe2's, after Kingma and Ba 2015. It has no bias correction.)";

constexpr const char* kDecayAdagrad = R"(Adagrad with Adam's first moment and AdamW's weight decay.

    m  = beta1 m + (1 - beta1) g
    v += g²
    p += lr (m / (1 - beta1^t) / (√v + epsilon) + weight_decay p)

The rule is Caffe2's, after Duchi, Hazan and Singer 2011.)";

}  // namespace opreg::optimizers::formulas
