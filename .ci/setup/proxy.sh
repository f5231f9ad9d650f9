# The Vercel AI SDK, which the proxy's tests use as a client that we did not write.
export TEST_VERCEL_AI_DIR="${XDG_CACHE_HOME:-$HOME/.cache}/turntape-ci/vercel-ai-7.1.27"
if [ ! -f "$TEST_VERCEL_AI_DIR/installed" ]; then
    mkdir -p "$TEST_VERCEL_AI_DIR"
    npm install --prefix "$TEST_VERCEL_AI_DIR" --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error \
        ai@7.1.27 @ai-sdk/openai@4.0.145 @ai-sdk/anthropic@4.0.129 zod@4.7.4 &&
        touch "$TEST_VERCEL_AI_DIR/installed"
fi
