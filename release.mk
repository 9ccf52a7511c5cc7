# A release: the wheel, the images and the chart, all with the version in tuner/enginetune/__init__.py.
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"$$/\1/p' tuner/enginetune/__init__.py)
REGISTRY ?= localhost
IMAGES ?= operator tuner-cpu tuner-export tuner-gpu
# `no` leaves TensorRT out of tuner-gpu.
TENSORRT ?= yes
# Or podman.
DOCKER ?= docker
HELM ?= helm

.PHONY: release wheel images chart push test-gpu-image

release: wheel chart images  ## Build the wheel and the chart into dist/, and the images

wheel: $(VENV)/.dev
	$(BIN)/python -m build --outdir dist

chart:
	$(HELM) package charts/enginetune --destination dist

images: $(addprefix image-,$(IMAGES))  ## BUILD_FLAGS go to each build, as in '--build-arg BASE_IMAGE=...'

image-%:
	$(DOCKER) build $(BUILD_FLAGS) --build-arg TENSORRT=$(TENSORRT) --target $* --tag $(REGISTRY)/enginetune-$*:$(VERSION) .

push: images  ## Build the images, and push them to REGISTRY
	set -e; for image in $(IMAGES); do $(DOCKER) push $(REGISTRY)/enginetune-$$image:$(VERSION); done

test-gpu-image: image-tuner-gpu  ## Compile and run an Inductor engine in tuner-gpu, confined as a pod is. Needs no GPU
	$(DOCKER) run $(RUN_FLAGS) --rm --read-only --network none --cap-drop ALL \
	  --security-opt no-new-privileges --tmpfs /tmp:exec,mode=1777,size=4g --workdir /tmp \
	  --volume $(CURDIR)/examples/offline:/example:ro --volume $(CURDIR)/constraints.txt:/constraints.txt:ro \
	  --volume $(CURDIR)/tests/in_gpu_image.py:/check.py:ro \
	  --entrypoint python $(REGISTRY)/enginetune-tuner-gpu:$(VERSION) /check.py $(VERSION) $(TENSORRT)
