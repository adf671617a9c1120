"""The updates of one sweep. They take `Parameters` for a batch of chains, and change them in place.

The formulas use the notation of docs/mathematics_ncfr.md. For factor k and row n:

    π_k   usage               q_k   loadings             s_nk  whether the row uses the factor (its switch)
    p_k   slopes              c_k   factor_mean          z_nk  the factor's value, where it is on
    ψ_k   factor_variance     Ψy    diag(sigma²)         μ_nk  p_k·x_n + c_k
    α     alpha               β     concentration        λ(π)  αβ (1 − π)^(β − 1) / π, the intensity of the rates

There are N rows, d inputs and K factors. Normal(m, v) has variance v.
"""
