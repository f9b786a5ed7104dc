# docker build -t daliclip .
# torch's and DALI's wheels bring their CUDA libraries. The node supplies the driver.
FROM python:3.12-slim

# torch.compile and Triton build their kernels' launchers when they first run.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir '/src[s3,transformers,lora,prometheus]' && rm -rf /src

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video PYTHONUNBUFFERED=1
# GKE mounts the driver here, and sets no paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
WORKDIR /work
ENTRYPOINT ["daliclip"]
