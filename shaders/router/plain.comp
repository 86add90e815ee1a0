#version 460
// topk_moe as one would first write it. It needs no other file.
//
// An invocation routes one token. For each rank it scans all experts for the best one that ranks after the last
// winner, and then it weighs the winners. The grid is tokens / 64, rounded up.

layout(local_size_x = 64) in;

const uint SOFTMAX = 0, TOPK_SOFTMAX = 1, SIGMOID = 2, SQRT_SOFTPLUS = 3;
layout(constant_id = 0) const uint GATING = SOFTMAX;
layout(constant_id = 1) const bool RENORMALIZE = true;
layout(constant_id = 2) const bool ROUTER_BIAS = false;
layout(constant_id = 3) const bool SELECTION_BIAS = false;
layout(constant_id = 4) const float ROUTE_SCALE = 1;
layout(push_constant) uniform Shape { uint tokens, experts, top_k; };

layout(binding = 0) readonly buffer Logits { float logits[]; };                  // [tokens, experts]
layout(binding = 1) readonly buffer RouterBias { float router_bias[]; };         // added to the logits
layout(binding = 2) readonly buffer SelectionBias { float selection_bias[]; };   // changes only the choice
layout(binding = 3) buffer Ids { uint ids[]; };                                  // [tokens, top_k], best first
layout(binding = 4) writeonly buffer Shares { float shares[]; };                 // their routing weights

#define token gl_GlobalInvocationID.x
const float LOWEST = -3e38, HIGHEST = 3e38;

float logit(uint expert) { return logits[token * experts + expert] + (ROUTER_BIAS ? router_bias[expert] : 0); }

// log(1 + e^x). For a very negative x the sum would round to 1, so a series takes over.
float softplus(float x) {
    float e = exp(-abs(x));
    return max(x, 0) + (e < 0.1 ? e * (1 - e * (1. / 2 - e * (1. / 3 - e * (1. / 4 - e / 5)))) : log(1 + e));
}

// Scores are kept as logarithms, which neither overflow nor vanish. A NaN logit scores 0.
float log_score(uint expert) {
    float x = logit(expert);
    if (isnan(x)) return LOWEST;
    if (GATING == SIGMOID) x = -softplus(-x);
    if (GATING == SQRT_SOFTPLUS) x = 0.5 * (x < -20 ? x : log(softplus(x)));
    return clamp(x, LOWEST, HIGHEST);
}

// A weight is exp(log_score - peak) / total. Softmax and renormalising differ only in which experts the total is over.
float peak = 0, total = 1;
float weight(uint expert) { return log_score(expert) == LOWEST ? 0 : exp(log_score(expert) - peak) / total; }

void normalize_over(bool winners_only) {
    uint count = winners_only ? top_k : experts;
    float sum = 0;
    peak = LOWEST;
    total = 1;
    for (uint i = 0; i < count; i++) peak = max(peak, log_score(winners_only ? ids[token * top_k + i] : i));
    for (uint i = 0; i < count; i++) sum += weight(winners_only ? ids[token * top_k + i] : i);
    total = max(sum, 1);
}

float ranking(uint expert) {
    if (!SELECTION_BIAS || isnan(logit(expert))) return logit(expert);
    return (GATING == TOPK_SOFTMAX ? logit(expert) : weight(expert)) + selection_bias[expert];
}

// NaN ranks last, and a tie goes to the lower id.
bool ranks_before(uint a, uint b) {
    float first = ranking(a), second = ranking(b);
    if (isnan(first) != isnan(second)) return isnan(second);
    return (isnan(first) || first == second) ? a < b : first > second;
}

void main() {
    if (token >= tokens) return;
    if (GATING == SOFTMAX) normalize_over(false);

    uint last = 0;
    for (uint rank = 0; rank < top_k; rank++) {
        uint best = experts;  // none yet
        for (uint expert = 0; expert < experts; expert++) {
            bool is_free = rank == 0 || ranks_before(last, expert);
            if (is_free && (best == experts || ranks_before(expert, best))) best = expert;
        }
        ids[token * top_k + rank] = last = best;
    }

    if (RENORMALIZE) normalize_over(true);
    for (uint rank = 0; rank < top_k; rank++)
        shares[token * top_k + rank] = ROUTE_SCALE * weight(ids[token * top_k + rank]);
}
